"""Time and memory of reading large datasets, the first time and from the cache. Needs Linux.

Each case also runs at a tenth of its size, to show how both grow. Every load has a process of its own.
"""

import argparse
import io
import os
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from fedglad.config.data import DataSettings
from fedglad.data.loading import load_dataset

CASES = {
    "array": (500_000, 32, None),
    "thumbnails": (500_000, 32, (32, 32)),
    "table": (100_000, 32, (32, 32)),
    "photos": (13_000, 128, (500, 375)),
}
"""The number of images, --res, and the size of the JPEG files, or None for one .npz."""


def make_npz(folder: Path, count: int, side: int) -> Path:
    images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=images, labels=np.arange(count) % 10)
    return folder / "images.npz"


def make_zip(folder: Path, count: int, size: tuple[int, int], table: bool) -> Path:
    """Ten classes of smooth noise, in class folders or beside a `table` of labels and patients."""
    random = np.random.default_rng(0)
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for number in range(count):
            coarse = random.integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize(size).save(buffer := io.BytesIO(), "JPEG", quality=90)
            archive.writestr(f"{'images' if table else number % 10}/{number}.jpg", buffer.getvalue())
        if table:
            rows = (f"{number},{number % 10},{number // 3}\n" for number in range(count))
            archive.writestr("labels.csv", "id,label,patient\n" + "".join(rows))
    return folder / "images.zip"


def measure(path: Path, side: int) -> tuple[float, float]:
    """CPU seconds of one load, and the most megabytes that it adds, sampled 20 times a second."""
    memory, start = [_own_megabytes()], time.process_time()
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load_dataset, DataSettings(data_path=path, res=side))
        while wait([loading], timeout=0.05).not_done:
            memory.append(_own_megabytes())
    loading.result()
    return time.process_time() - start, max(*memory, _own_megabytes()) - memory[0]


def _own_megabytes() -> float:
    """Resident memory without mapped files, whose pages the system takes back when it needs them."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def run_case(name: str, count: int) -> None:
    _, side, size = CASES[name]
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        os.environ["FEDGLAD_CACHE"] = scratch
        folder = Path(scratch)
        path = make_zip(folder, count, size, name == "table") if size else make_npz(folder, count, side)
        loads = [pool.submit(measure, path, side).result() for _ in ("first", "again")]
    cells = " | ".join(f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in loads)
    print(f"| {name} | {count:,} | {side} | {count * 3 * side**2 / 1e6:,.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    arguments = parser.parse_args()
    print("| Case | Images | `--res` | Decoded size | First load | Second load |\n|---|---|---|---|---|---|")
    for case in arguments.cases:
        for share in (0.1, 1):
            run_case(case, round(CASES[case][0] * arguments.scale * share))
