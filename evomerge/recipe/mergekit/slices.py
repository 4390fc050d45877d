"""Translates one slice of a mergekit config into a `Blend`, a merge in parameter space."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from evomerge.checkpoint.architecture import is_before_the_layers
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import TOWERS, TensorKey
from evomerge.errors import InputError
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, Coefficient
from evomerge.recipe.mergekit.config import MergekitConfig, Slice, SliceInput
from evomerge.recipe.mergekit.parameters import mergekit_names, resolve_parameter

_BASE_IS_THE_FIRST_INPUT = ("slerp", "nearswap", "arcee_fusion")
REPEAT_SUFFIX = " again"  # appended to a model's name for each further use of it in one slice


class Position(NamedTuple):
    """Says where a slice stands in the merged model."""

    number: int  # among the slices
    first_layer: int  # in the result
    is_last: bool


class SliceTranslator:
    """Checks one slice, and resolves its method, base, inputs and parameters as mergekit does."""

    def __init__(
        self,
        config: MergekitConfig,
        piece: Slice,
        position: Position,
        sources: Mapping[Location, Source],
        depths: Mapping[Location, int],
    ) -> None:
        """Takes from `sources` each model's tensor names, and from `depths` its number of layers."""
        self._depths = depths
        self._config, self._piece, self._position, self._sources = config, piece, position, sources
        self._method, self._base, self._inputs = self._roles()
        self._members = [*self._inputs, *([self._base] if self._base else [])]
        self._length = self._members[0].length
        if any(member.length != self._length for member in self._members) or self._length < 1:
            raise InputError("its models must give the same number of layers, and at least one")
        for member in self._members:
            if member.layer_range[1] > (depth := depths[member.model]):
                raise InputError(f"{list(member.layer_range)} is asked of {member.model}, which has {depth} layers")

    def blend(self, name: str, names: Mapping[Location, str], states_layers: bool) -> Blend:
        """Returns the slice as a `Blend` called `name`. `names` gives the name of each model.

        With `states_layers`, layers are paired by their places even if whole models are blended.
        """
        models = [member.model for member in self._members]
        named = {names[m.model] + REPEAT_SUFFIX * models[:n].count(m.model): m for n, m in enumerate(self._members)}
        is_whole = all(member.length == self._depths[member.model] for member in self._members)
        try:
            return Blend(
                name=name,
                method=self._method,
                base=list(named)[-1] if self._base else None,
                seed=self._position.number,
                layers=None
                if is_whole and not states_layers
                else {name: member.layer_range for name, member in named.items()},
                parameters=self._parameters(None),
                models=dict(zip(named, map(self._parameters, self._inputs), strict=False)),
            )
        except ValidationError as error:
            raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error

    def _roles(self) -> tuple[str, SliceInput | None, list[SliceInput]]:
        """Returns evomerge's method for the slice, its base (if the method uses one) and its inputs."""
        method, sources = self._config.merge_method, self._piece.sources
        location = self._piece.base_model or self._config.base_model
        base = next((source for source in sources if source.model == location), None)
        others = [source for source in sources if source is not base]
        if base is None and location is not None and method != "passthrough":
            if len({source.layer_range for source in others}) > 1 and self._config.module.slices:
                raise InputError("the base model must be among its sources, so that its layers are known")
            base = SliceInput.model_construct(model=location, parameters={}, layer_range=others[0].layer_range)
        if base is None:
            if METHODS[method].base == "required" or method in _BASE_IS_THE_FIRST_INPUT:
                raise InputError(f"{method} needs a 'base_model'")
            return method, None, sources
        if not others:
            return "passthrough", None, sources
        if METHODS[method].base != "unused":
            return method, base, others
        takes_part = method != "linear" or any("weight" in scope for scope in self._scopes(base))
        return method, None, [base, *others] if takes_part else others

    def _parameters(self, member: SliceInput | None) -> dict[str, Coefficient]:
        """Returns the per-model parameters of `member`, or the shared parameters if it is None."""
        known = METHODS[self._method].parameters
        names = (name for name in mergekit_names(self._method) if known[name].per_input == (member is not None))
        return {name: self._coefficient(name, member) for name in names}

    def _coefficient(self, parameter: str, member: SliceInput | None) -> Coefficient:
        """Returns a parameter's value for each tensor, or a single value if they are all equal.

        Filters match the model's own tensor names for a per-model parameter, and the result's for a shared one.
        """
        frame, start = self._sources[self._inputs[0].model], self._inputs[0].layer_range[0]
        first = member.layer_range[0] if member else self._position.first_layer
        values, scopes, in_towers = {}, self._scopes(member), _places_in_towers(frame)
        keys = list(frame.tensors)
        if self._depths[self._inputs[0].model] != frame.depth:  # another document has restacked it
            roles = dict.fromkeys(role for layer, role in keys if layer is not None)
            keys = [key for key in keys if key.layer is None] + [
                TensorKey(start + n, role) for n in range(self._length) for role in roles
            ]
        for layer, role in keys:
            if layer is None:
                key, tensor, progress = (
                    TensorKey(None, role),
                    frame.naming.name(TensorKey(None, role)),
                    in_towers.get(role, 0.0),
                )
                is_used = self._position.number == 0 if is_before_the_layers(role) else self._position.is_last
            elif 0 <= (slot := layer - start) < self._length:
                key, tensor, is_used = TensorKey(slot, role), frame.naming.name(TensorKey(first + slot, role)), True
                progress = slot / (self._length - 1) if self._length > 1 else 1.0
            else:
                continue
            value = resolve_parameter(self._method, parameter, scopes, tensor, progress)
            if value is None and is_used:
                whose = f" of {member.model}" if member else ""
                raise InputError(f"the parameter '{parameter}' is missing for {tensor}{whose}")
            values[str(key)] = 1.0 if value is None else value
        return values if len(set(values.values())) > 1 else next(iter(values.values()))

    def _scopes(self, member: SliceInput | None) -> list[dict[str, Any]]:
        """Returns the `parameters` mappings that apply, with the innermost first."""
        outer = [self._piece.parameters, self._config.module.parameters, self._config.parameters]
        return [member.parameters, *outer] if member else outer


def _places_in_towers(source: Source) -> dict[str, float]:
    """Returns how far each tensor of a tower's layers is through its stack, from 0 to 1, for gradients."""
    found = [
        match
        for _, role in source.tensors
        if role.startswith(TOWERS) and (match := re.match(r"(.+?)\.(\d+)\..+", role))
    ]
    last = {match[1]: int(match[2]) for match in sorted(found, key=lambda match: int(match[2]))}
    return {match[0]: int(match[2]) / last[match[1]] if last[match[1]] else 1.0 for match in found}
