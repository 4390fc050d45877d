"""Wraps torch.compile with a fallback for machines where it does not work."""

from collections.abc import Callable
from typing import Any

import torch

from evomerge.logs import announce_fallback


class Compiled[T]:
    """Compiles a function at its first call. The function must begin by calling `require_compiled`."""

    def __init__(self, function: Callable[..., T], **settings: Any) -> None:
        import torch._dynamo

        # Each method, number of inputs and kind of layer is one variant of the same few functions.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
        self._function, self._settings = function, settings
        self._compiled: Callable[..., T] | None = None
        self._has_failed = False

    def __call__(self, *args: Any, fallback: Callable[[], T]) -> T:
        """Returns the compiled function's result or, once compiling has failed, the fallback's."""
        if self._has_failed:
            return fallback()
        try:
            self._compiled = self._compiled or torch.compile(self._function, **self._settings)
            return self._compiled(*args)
        except Exception as error:  # the compiler, the linker and the driver each raise their own
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise torch.OutOfMemoryError(str(error)) from error
            cause = str(error) or type(error).__name__
        result = fallback()  # if this raises too, the compiler was not at fault
        self._has_failed = True
        announce_fallback("Running uncompiled, which is slower", cause)
        return result


def require_compiled(is_compiling: bool) -> None:
    """Raises if torch runs the caller uncompiled, as it silently does for bfloat16 on a T4 or a V100.

    The caller must ask `torch.compiler.is_compiling()` itself, because torch would still compile this function.
    """
    if not is_compiling:
        raise RuntimeError("torch.compile skipped the function")
