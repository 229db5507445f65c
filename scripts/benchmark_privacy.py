"""DP-SGD's speed and memory, beside Opacus's own PrivacyEngine on the same networks.

Each figure comes from a fresh process, on random 1×32×32 images, after one lot of warm-up. Our steps include
charging a ledger on disk. Memory is how far the process's peak rose once the data and network were built.
The last column is the share of our CPU time that drawing and adding the noise takes.

    python scripts/benchmark_privacy.py [--models ConvNet-w32 CNN] [--threads 1]
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch.utils.data import DataLoader, TensorDataset

from fedglad.core.compute import Compute
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.privacy.ledger import Ledger
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret
from fedglad.privacy.sgd import DpSgd
from fedglad.runs.hardware import peak_bytes
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, Trainer

CPU = torch.device("cpu")
EXAMPLES = 16_384
SHAPE = (1, 32, 32)
RATE = 0.1


@dataclass(frozen=True)
class Case:
    contender: str
    model: str
    lot: int
    physical: int
    threads: int
    seconds: float


class TimedSecret(Secret):
    seconds = 0.0

    def noised(self, total: torch.Tensor, deviation: float) -> torch.Tensor:
        start = time.process_time()
        noised = super().noised(total, deviation)
        TimedSecret.seconds += time.process_time() - start
        return noised


def ours(network: Network, data: ImageSet, case: Case) -> Iterator[int]:
    """Takes steps, and yields each lot's size."""
    mechanism = Mechanism(case.lot / EXAMPLES, 1.0, 10**6)
    privacy = DpSgd(mechanism, EXAMPLES, 1.0, case.physical, TimedSecret())
    trainer = Trainer(
        network, data, Recipe(epochs=1, batch_size=case.lot, lr=RATE), Compute(CPU), privacy=privacy
    )
    with tempfile.TemporaryDirectory() as folder:
        account = Ledger(Path(folder, "ledger.json")).declare("run", {"weights": mechanism})
        for lot in privacy.lots(EXAMPLES):
            account.charge("weights")
            trainer.step(lot, RATE, torch.Generator())
            yield len(lot)


def opacus(network: Network, data: ImageSet, case: Case) -> Iterator[int]:
    warnings.simplefilter("ignore")
    module, optimizer, lots = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), RATE),
        data_loader=DataLoader(TensorDataset(data.images, data.labels), case.lot),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    size = 0
    with BatchMemoryManager(
        data_loader=lots, max_physical_batch_size=case.physical, optimizer=optimizer
    ) as batches:
        for images, labels in itertools.chain.from_iterable(itertools.repeat(batches)):
            F.cross_entropy(module(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            size += len(images)
            if not optimizer._is_last_step_skipped:
                yield size
                size = 0


CONTENDERS: dict[str, Callable[[Network, ImageSet, Case], Iterator[int]]] = {
    "fedglad": ours,
    "Opacus": opacus,
}


def measure(case: Case) -> tuple[float, float, float, float]:
    """Examples for each second, and for each second of CPU time; MB; and the noise's share of the time."""
    torch.set_num_threads(case.threads)
    data = ImageSet(torch.randn(EXAMPLES, *SHAPE), torch.randint(10, (EXAMPLES,)))
    network = build_model(ModelSpec.parse(case.model), SHAPE, 10, torch.Generator())
    resident = psutil.Process().memory_info().rss
    steps = CONTENDERS[case.contender](network, data, case)
    next(steps)
    TimedSecret.seconds = 0
    examples, wall, cpu = 0, time.perf_counter(), time.process_time()
    while not examples or time.process_time() - cpu < case.seconds:
        examples += next(steps)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return examples / wall, examples / cpu, (peak_bytes(CPU) - resident) / 1e6, TimedSecret.seconds / cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["ConvNet-w32", "CNN", "ResNet20", "ViT-w64-d2"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3, help="of CPU time for each figure")
    parser.add_argument("--lot", type=int, default=512)
    arguments = parser.parse_args()
    base = Case("fedglad", arguments.models[0], arguments.lot, 64, arguments.threads, arguments.seconds)
    cases = [replace(base, model=model, contender=name) for model in arguments.models for name in CONTENDERS]
    cases += [replace(base, lot=4096), replace(base, physical=16), replace(base, physical=256)]
    print("| Model | | Lot | Physical batch | Examples/s | Examples/CPU s | MB | Noise |")
    print("|---" * 8 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case, (*figures, noise) in zip(cases, pool.imap(measure, cases), strict=True):
            cells = [case.model, case.contender, case.lot, case.physical, *(f"{x:,.0f}" for x in figures)]
            cells.append(f"{noise:.1%}" if noise else "")
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
