"""Folding hop scales into weights, so that a scaled path is a stock model.

A norm removes the scale of its input, so scaling the stream by c equals dividing by c what each later layer adds.
"""

import re
from typing import NamedTuple

from evomerge.errors import InputError
from evomerge.merge.terms import Model, Scaled, Term

# Beyond this range of the running product of scales, the norms' epsilon starts to show.
STREAM_RANGE = (0.1, 10.0)


class _Fold(NamedTuple):
    divide: str
    multiply: str = "(?!)"  # layers that read the stream with no norm before them
    offset: float = 0.0  # norms that store their weight less one


_POST_NORMS = r"post_(attention|feedforward)_layernorm\."
_FOLDS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "smollm3", "gemma"),
        _Fold(r"\.(o_proj|down_proj|w2)(\.|$)"),
    ),
    "gpt2": _Fold(r"\.c_proj\."),
    "gpt_neox": _Fold(r"\.(dense|dense_4h_to_h)\."),
    **dict.fromkeys(("gemma2", "gemma3_text"), _Fold(_POST_NORMS, offset=1.0)),
    "olmo2": _Fold(_POST_NORMS, multiply=r"\.(q|k|v|gate|up)_proj\."),
}


def check_foldable(family: str) -> None:
    if family not in _FOLDS:
        raise InputError(f"hop scales cannot be folded into the weights of a {family} model; set `scaling: none`")


def fold_scales(model: Model, family: str) -> Model:
    if all(layer.scale == 1 for layer in model.layers):
        return model
    check_foldable(family)
    layers, stream = [], 1.0
    for layer in model.layers:
        stream *= layer.scale
        terms = tuple((role, _folded(role, term, stream, _FOLDS[family])) for role, term in layer.terms)
        layers.append(layer._replace(terms=terms, scale=1.0))
    return Model(model.ends, tuple(layers))


def _folded(role: str, term: Term, stream: float, fold: _Fold) -> Term:
    if stream != 1 and re.search(fold.divide, role):
        return Scaled(term, 1 / stream, fold.offset)
    if stream != 1 and re.search(fold.multiply, role):
        return Scaled(term, stream, 0.0)
    return term
