"""Proposes a sequence's next tokens by n-gram lookup, for speculative decoding. One step checks them all."""

from collections.abc import Sequence

from evomerge.engine.requests import GenerateRequest

# The tokens to propose after a match of so many. A wrong one costs its share of a step, and a longer match is safer.
_PROPOSED = {16: 7, 8: 4, 5: 2, 3: 1}


class NgramDrafter:
    """Looks for a sequence's last tokens in the request's draft and in the sequence itself."""

    def __init__(self, request: GenerateRequest) -> None:
        self._prompt = _as_text(request.prompt)
        self._own, self._draft = self._prompt, self._prompt[-max(_PROPOSED) :] + _as_text(request.draft)

    def propose(self, output: Sequence[int], most: int) -> list[int]:
        """Returns up to `most` tokens that are likely to follow the output, which may only have grown."""
        self._own += _as_text(output[len(self._own) - len(self._prompt) :])
        for length, count in _PROPOSED.items():
            for text in (self._draft, self._own):
                if (found := text.find(last := self._own[-length:], 0, -1)) >= 0:
                    return [*map(ord, text[found + len(last) :][: min(count, most)])]
        return []


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))  # a string can be searched quickly
