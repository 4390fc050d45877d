"""Resolves mergekit's merge parameters: their names, defaults, filters and gradients across layers."""

from collections.abc import Iterable, Mapping
from typing import Any

from evomerge.errors import InputError, error_context
from evomerge.merge.method import Value
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import validate_parameters

_MERGEKIT_NAMES = {("multislerp", "normalize"): "normalize_weights", ("passthrough", "weight"): "scale"}
_NORMALIZED = ("ties", "della")
_REQUIRED = ("weight", "t")
WITHOUT_EFFECT = ("int8_mask", "eps")


def mergekit_names(method: str) -> dict[str, str]:
    """Returns a mapping from evomerge's name of each of the method's parameters to mergekit's name for it."""
    names = {name: _MERGEKIT_NAMES.get((method, name), name) for name in METHODS[method].parameters}
    return {ours: theirs for ours, theirs in names.items() if (method, ours) != ("karcher", "weight")}


def default_rescale(method: str) -> str:
    """Returns the value of `rescale` that matches mergekit's default for this method."""
    return "none" if METHODS[method].parameters["rescale"].default == "none" else "l1"


def resolve_parameter(
    method: str, name: str, scopes: Iterable[Mapping[str, Any]], tensor: str, position: float
) -> Value | None:
    """Returns a parameter's value for a tensor, from the innermost scope that gives one, or else its default.

    `position` is how far the tensor is through its slice, from 0 to 1. The result is None if the parameter is required
    and not given.
    """
    theirs, default = mergekit_names(method)[name], METHODS[method].parameters[name].default
    with error_context(f"the parameter '{theirs}'", ValueError, TypeError, KeyError):
        found = (_evaluate(scope.get(theirs), tensor, position, isinstance(default, bool | str)) for scope in scopes)
        value = next((each for each in found if each is not None), None)
        if value is None:
            if name == "rescale":
                return default_rescale(method)
            return (
                None if theirs in _REQUIRED else default or (name == "normalize" and method in _NORMALIZED) or default
            )
        if name == "rescale":
            return "l1" if validate_parameters("linear", {"normalize": value})["normalize"] else "none"
        return validate_parameters(method, {name: min(1.0, value) if name in ("density", "select_topk") else value})[
            name
        ]


def _evaluate(setting: Any, tensor: str, position: float, is_switch: bool) -> Any:
    """Returns the value of a scalar, gradient or list of filters for a tensor. A switch is not interpolated."""
    entries = setting if isinstance(setting, list) else [] if setting is None else [setting]
    if not any(isinstance(entry, dict) for entry in entries):
        place = position * (len(entries) - 1)
        if not entries or is_switch:
            return entries[int(place)] if entries else None
        below, above = float(entries[int(place)]), float(entries[min(int(place) + 1, len(entries) - 1)])
        return (1 - place % 1) * below + place % 1 * above
    for entry in entries:
        if not isinstance(entry, dict) or "value" not in entry:
            raise InputError("in a list with filters, each entry needs a 'value'")
        if entry.get("filter") in (None, "*") or str(entry["filter"]) in tensor:
            return _evaluate(entry["value"], tensor, position, is_switch)
    return None
