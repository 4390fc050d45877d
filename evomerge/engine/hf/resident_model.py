"""Keeps one transformers model on the device, and merges each candidate into its parameters."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from evomerge.checkpoint.parameter_names import ParameterNames
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.hf.loading import load_hf_model
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.lazy import LazyModel, LazyTensor, MergedTensor


class ResidentModel:
    """Holds a transformers model that owns its weights, and rewrites those that differ in the next candidate."""

    def __init__(self, template: Source, model: LazyModel, weight_cache: WeightCache) -> None:
        self._template, self._weight_cache, plan = template, weight_cache, weight_cache.plan
        self._config, self._loaded = _checkpoint(template, model)
        tensors = {name: self._own_copy(lazy) for name, lazy in self._loaded.items()}
        self.module = load_hf_model(self._config, tensors, plan.dtype, device_map=plan.device).requires_grad_(False)
        self.names, self._state = ParameterNames(self.module), self.module.state_dict(keep_vars=True)
        # The checkpoint's tensors that make up each parameter: one, or several as for stacked experts.
        self.parts: dict[str, list[str]] = {}
        for name in self._loaded:
            if (target := self.names.target(name)[0]) in self._state:
                self.parts.setdefault(target, []).append(name)
        self._versions = self._current_versions()

    def accepts(self, template: Source, model: LazyModel) -> bool:
        """Returns whether `update` can give this model. It cannot once a forward pass has changed the weights."""
        config, named = _checkpoint(template, model)
        is_alike = config == self._config and named.keys() == self._loaded.keys()
        return is_alike and self._versions == self._current_versions() and self._loads_as_transformers_does

    def update(self, model: LazyModel) -> None:
        """Overwrites the parameters in which this model differs from the one before."""
        _, named = _checkpoint(self._template, model)
        cache, jobs, self._versions = self._weight_cache, [], []  # not to be reused if this fails half way
        for target, names in self.parts.items():
            if all(named[name] == self._loaded[name] for name in names):
                continue
            lazy, parameter = named[names[0]], self._state[target]
            is_stored_alike = not self.names.target(names[0])[1] and parameter.dtype == cache.dtype_of(lazy)
            if is_stored_alike and isinstance(lazy, MergedTensor) and cache.is_computed(lazy):
                jobs.append((lazy, parameter.detach()))
            else:
                for name, value in self._converted(names, named).items():
                    self._state[name].copy_(value)
        cache.blend_into(jobs)
        self._loaded, self._versions = named, self._current_versions()

    def parameters_of(self, target: str) -> dict[str, Tensor]:
        """Returns, by name, the parameters that the tensors of one entry of `parts` are converted to."""
        shapes = {name: torch.empty(self._loaded[name].shape, device="meta") for name in self.parts[target]}
        return {name: self._state[name] for name in self.names.convert(shapes)}

    def checkpoint_name(self, key: TensorKey) -> str:
        """Returns the name that a tensor of the language model has in the checkpoint."""
        return (self._template.vlm or self._template).naming.name(key)

    def layer(self, index: int) -> torch.nn.Module:
        """Returns one of the language model's decoder layers."""
        name = self.names.target(self.checkpoint_name(TensorKey(index, "weight")))[0]
        return self.module.get_submodule(name.removesuffix(".weight"))

    @contextmanager
    def scaled(self, scales: Sequence[float | Tensor]) -> Iterator[None]:
        """Multiplies each layer's input by its scale until the block ends."""
        with ExitStack() as hooks:
            for index, scale in enumerate(scales):
                if isinstance(scale, Tensor) or scale != 1:
                    hooks.enter_context(self.layer(index).register_forward_pre_hook(partial(_scale_input, scale)))
            yield

    @cached_property
    def _loads_as_transformers_does(self) -> bool:
        """Returns whether `update` would give every weight the value that `from_pretrained` gave it."""
        unchecked = set(map(id, self._state.values()))
        for names in self.parts.values():
            for name, value in self._converted(names, self._loaded).items():
                if not torch.equal(self._state[name], value.to(self._state[name].dtype)):
                    return False
                unchecked.discard(id(self._state[name]))
        return not unchecked

    def _converted(self, names: list[str], named: dict[str, LazyTensor]) -> dict[str, Tensor]:
        return self.names.convert({name: self._weight_cache.tensor(named[name]) for name in names})

    def _own_copy(self, lazy: LazyTensor) -> Tensor:
        tensor = self._weight_cache.tensor(lazy)
        return tensor if self._weight_cache.is_computed(lazy) else tensor.clone()  # or merging would overwrite a source

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self._state.values()]


def _checkpoint(template: Source, model: LazyModel) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    by_key = dict(model.items())
    config, named = template.whole(by_key)
    return config, {**named}


def _scale_input(scale: float | Tensor, _: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden, *others = arguments
    return (hidden.float() * scale).to(hidden.dtype), *others
