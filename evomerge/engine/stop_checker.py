"""Decides when a generated sequence is finished, and detokenizes it."""

from collections.abc import Sequence
from typing import Any

from evomerge.checkpoint.alignment import eos_token_ids
from evomerge.engine.requests import Completion, GenerateRequest


class StopChecker:
    """Checks generated tokens for an end-of-sequence token, a stop string or the token limit."""

    def __init__(self, tokenizer: Any, generation_config: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._special_ids = {
            str(token): index for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self.generation_config = generation_config

    def finished_length(self, request: GenerateRequest, answer: Sequence[int], checked: int) -> int | None:
        """Returns how many generated tokens to keep if the sequence is finished, and else None.

        The first `checked` tokens are already known not to finish it.
        """
        return self._natural_end(request, answer, checked) or (
            len(answer) if len(answer) >= request.max_tokens else None
        )

    def completion(self, request: GenerateRequest, answer: Sequence[int]) -> Completion:
        """Returns the completion for generated tokens that have already been cut to their final length."""
        text = self.tokenizer.decode(answer, skip_special_tokens=True)
        marker = self._special_ids.get(request.think_end or "")
        if marker in answer:  # `skip_special_tokens` would drop the marker, so it is put back
            end = len(answer) - answer[::-1].index(marker)
            thought, rest = (
                self.tokenizer.decode(part, skip_special_tokens=True) for part in (answer[:end], answer[end:])
            )
            text = f"{thought}{request.think_end}{rest}"
        cut_off = len(answer) >= request.max_tokens and not self._natural_end(request, answer, len(answer) - 1)
        return Completion(text, cut_off, tuple(answer))

    def _natural_end(self, request: GenerateRequest, answer: Sequence[int], checked: int) -> int | None:
        ends = eos_token_ids(self.generation_config | dict(request.options), self.tokenizer)
        length = next((index + 1 for index in range(checked, len(answer)) if answer[index] in ends), None)
        # A stop string may have begun in tokens already checked; no token is shorter than a byte.
        start = max(0, checked - max((len(stop.encode()) for stop in request.stops), default=0) - 1)

        def stops_by(count: int) -> bool:
            text = self.tokenizer.decode(answer[start:count])
            if request.think_end and any(stop in text for stop in request.stops):
                _, has_thought, rest = self.tokenizer.decode(answer[:count]).rpartition(request.think_end)
                text = rest.lstrip() if has_thought else ""
            return any(stop in text for stop in request.stops)

        if request.stops and stops_by(length or len(answer)):
            return next(count for count in range(checked + 1, len(answer) + 1) if stops_by(count))
        return length
