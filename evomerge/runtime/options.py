"""Where and how the work runs. None of this is in a recipe, so that one recipe serves any machine."""

from dataclasses import dataclass

from evomerge.errors import InputError


@dataclass(frozen=True)
class Options:
    """Holds the options that say where a command runs."""

    device: str | None = None
    max_memory: int | None = None  # bytes on each device
    allow_code_execution: bool = False
    workers: int | None = None
    ray_address: str | None = None


def in_bytes(size: int | str | None) -> int | None:
    """Returns a size such as `24GB` in bytes."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if not isinstance(size, str):
            return size
        if size[-1:].isalpha() and (count := int(TypeAdapter(ByteSize).validate_python(size))):
            return count
    except ValidationError:
        pass
    raise InputError(f"--max-memory: '{size}' is not a size with a unit, such as 24GB")
