"""torch.compile, where there is a compiler."""

import logging
from collections.abc import Callable
from typing import Any

import torch

log = logging.getLogger(__name__)


class Compiled:
    """A function compiled at its first call. If compiling fails, it runs as written from then on."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        import torch._dynamo

        # Each method, number of inputs and kind of layer is one variant of the same few functions.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        self._plain = function
        self._compiled: Callable[..., Any] | None = torch.compile(function, **settings)

    @property
    def works(self) -> bool:
        return self._compiled is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None:
            try:
                return self._compiled(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                if "out of memory" in str(error):
                    raise torch.OutOfMemoryError(str(error)) from error
                log.warning("Running uncompiled, which is slower: %s", str(error).strip().splitlines()[0])
                self._compiled = None
        return self._plain(*args, **kwargs)
