"""Merges language models by evolutionary search."""

from evomerge.api import apply, search
from evomerge.errors import InputError
from evomerge.results import Applied, Generation, Run

__all__ = ["Applied", "Generation", "InputError", "Run", "apply", "search"]
