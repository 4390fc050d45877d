"""Where and how the work runs. None of this is in a recipe, so that one recipe serves any machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    device: str | None = None
    max_memory: int | None = None  # bytes on the device
    allow_code_execution: bool = False
