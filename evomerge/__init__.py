"""Evolutionary merging of language models."""

from evomerge.api.public import apply, search
from evomerge.api.results import Applied, Generation, Run
from evomerge.errors import InputError

__all__ = ["Applied", "Generation", "InputError", "Run", "apply", "search"]
