"""Where and how the arithmetic runs."""

from typing import Literal

from fedglad.config.base import Section, option


class DeviceSettings(Section):
    heading = "Compute"

    seed: int = option(0, "Seed of everything but the partition.", ge=0, lt=2**63)
    device: str = option("auto", "cpu, cuda, cuda:N, mps, or auto for the best there is.")
    precision: Literal["fp32", "bf16"] = option(
        "fp32", "bf16 runs convolutions in bfloat16, which is quicker where the hardware has it."
    )


class ComputeSettings(DeviceSettings):
    heading = "Compute"

    jobs: int | None = option(
        None,
        "Clients or evaluations that run side by side.  [default: the CPU's threads, if memory allows]",
        ge=1,
        le=1024,
    )
    memory: float | None = option(
        None,
        "The memory in GB that --sg-batch auto and --jobs plan for.  [default: half of the device's]",
        gt=0,
    )
