"""Uploads are checked before anything uses them."""

import json
import math
from functools import cached_property
from typing import Any

import torch

from fedglad.core.records import Forms, Record, Tensors, forms
from fedglad.federation.messages import Request
from fedglad.federation.methods.base import Method

MB = 1e6


class LeftOut(Exception):
    """A client has no part in an exchange. The text completes "Left out client 3: ..."."""

    def __init__(self, reason: str, shareable: bool = False) -> None:
        super().__init__(reason)
        self.shareable = shareable
        """Whether the text is known to tell nothing of the client's data."""


class UploadValidator:
    """It judges form, not intent: finite numbers of the right shape pass, however misleading they are."""

    def __init__(self, method: Method) -> None:
        self.method, self.context = method, method.context

    def check(self, request: Request, upload: Record) -> None:
        """Raise LeftOut unless the upload is what the exchange asks for."""
        exchange, limit = request.exchange, self.context.settings.transport.max_upload
        check_size(upload.nbytes + len(_strict_json(upload.values)), limit)
        if undeclared := upload.parts.keys() - exchange.uploads:
            names = ascii(", ".join(sorted(undeclared))[:60])[1:-1]
            raise LeftOut(f"it sent {names}, which the exchange {exchange.name!r} does not declare")
        for name in exchange.numbers:
            if type(number := upload.values.get(name, -1)) not in (int, float) or not 0 <= number < 1e18:
                raise LeftOut(f"it sent no valid number of {name}")
        for part, wanted in self._expected(request, upload).items():
            if forms(upload.parts.get(part, {})) != wanted:
                raise LeftOut(f"its {part} should have other names, shapes or types")
        for part, tensors in upload.parts.items():
            if not _finite(tensors):
                raise LeftOut(f"it sent NaN or infinite {part}")

    def _expected(self, request: Request, upload: Record) -> dict[str, Forms]:
        expected = self.method.upload_forms(request)
        if "weights" in request.exchange.uploads and "weights" in request.content.parts:
            expected.setdefault("weights", forms(request.content.parts["weights"]))
        if "labels" in upload.values or upload.parts.keys() & {"images", "latents", "generator"}:
            expected = self._synthetic_set(upload) | expected
        return expected

    def _synthetic_set(self, upload: Record) -> dict[str, Forms]:
        context, settings, labels = self.context, self.context.settings, upload.values.get("labels")
        if context.renderer is None or not isinstance(labels, list) or not labels:
            raise LeftOut("it sent a synthetic set without labels, or where none is due")
        if any(type(label) is not int or not 0 <= label < context.classes for label in labels):
            raise LeftOut(f"it sent unknown labels: they run from 0 to {context.classes - 1}")
        if len(labels) > (most := self.method.most_images):
            raise LeftOut(f"it sent {len(labels):,} images, and at most {most:,} are due")
        expected: dict[str, Forms] = {}
        if "latents" in upload.parts:
            rows = self._one_latent.items()
            expected["latents"] = {name: (row.dtype, (len(labels), *row.shape[1:])) for name, row in rows}
        if "images" in upload.parts or not expected:
            sent = upload.parts.get("images", {}).get("images")
            kind = torch.uint8 if sent is not None and sent.dtype == torch.uint8 else torch.float32
            expected["images"] = {"images": (kind, (len(labels), *context.shape))}
        if "generator" in upload.parts:
            if not (settings.prior.learns_generator and (decoder := context.renderer.space.decoder)):
                raise LeftOut("it sent a generator, and this run learns none")
            expected["generator"] = forms(decoder.state_dict())
        return expected

    @cached_property
    def _one_latent(self) -> Tensors:
        assert self.context.renderer is not None
        return self.context.renderer.space.example()


def check_size(nbytes: int, limit: float) -> None:
    if nbytes > limit * MB:
        raise LeftOut(f"its upload of {math.ceil(nbytes / 1e4) / 100:g} MB exceeds --max-upload {limit:g}")


def _strict_json(values: dict[str, Any]) -> str:
    try:
        return json.dumps(values, allow_nan=False)
    except (TypeError, ValueError):
        raise LeftOut("it sent values that are NaN, infinite or not JSON") from None


def _finite(tensors: Tensors) -> bool:
    """With one wait for a GPU, however many tensors there are."""
    try:
        flags = [tensor.isfinite().all() for tensor in tensors.values()]
    except RuntimeError:  # a type that PyTorch can store but not test
        return False
    return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())
