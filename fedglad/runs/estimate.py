"""What a run will cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]
    """By kind of work."""
    memory_bytes: float
    upload_bytes: float = 0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = ", ".join(f"{work} {_duration(seconds)}" for work, seconds in self.seconds.items())
        lines = [
            "Estimates, from a few timed steps on this machine:",
            f"Time       {_duration(sum(self.seconds.values()))}" + f" ({parts})" * (len(self.seconds) > 1),
            f"Memory     {size(self.memory_bytes)}",
        ]
        if self.upload_bytes:
            lines.append(f"Upload     {size(self.upload_bytes)} from all clients over all rounds")
        return "\n".join([*lines, *self.notes])


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def size(nbytes: float) -> str:
    unit, scale = ("GB", 1e9) if nbytes >= 1e9 else ("MB", 1e6) if nbytes >= 1e6 else ("kB", 1e3)
    return f"{nbytes / scale:,.1f} {unit}"
