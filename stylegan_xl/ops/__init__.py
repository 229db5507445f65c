"""The filtered leaky ReLU, on plain PyTorch, a native CPU kernel or Triton."""

from stylegan_xl.ops.dispatch import backend_name, chained, filtered_lrelu
from stylegan_xl.ops.fused import Step
from stylegan_xl.ops.resampling import Resampling

__all__ = ["Resampling", "Step", "backend_name", "chained", "filtered_lrelu"]
