"""When a generated answer is over."""

from collections.abc import Sequence
from typing import Any

from evomerge.engine.requests import Generate


class Stopper:
    def __init__(self, tokenizer: Any, generation_config: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._configured_ends = generation_config.get("eos_token_id")

    def length_if_over(self, request: Generate, answer: Sequence[int], checked: int) -> int | None:
        """How many of the tokens belong to the answer, if it has ended. The first `checked` did not end it."""
        configured = dict(request.options).get("eos_token_id", self._configured_ends)
        ends = {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list | tuple) else [configured])}
        length = next((index + 1 for index in range(checked, len(answer)) if answer[index] in ends), None)
        limit = length or len(answer)
        # A stop string may have begun in tokens already checked; no token is shorter than a byte.
        start = max(0, checked - max((len(stop.encode()) for stop in request.stops), default=0) - 1)

        def stops_by(count: int) -> bool:
            text = self.tokenizer.decode(answer[start:count])
            return any(stop in text for stop in request.stops)

        if request.stops and stops_by(limit):
            return next(count for count in range(checked + 1, limit + 1) if stops_by(count))
        return length or (len(answer) if len(answer) >= request.max_tokens else None)

    def text(self, answer: Sequence[int]) -> str:
        return str(self.tokenizer.decode(answer, skip_special_tokens=True))
