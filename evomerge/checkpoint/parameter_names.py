"""Maps tensors as a checkpoint stores them to the parameters of a transformers module."""

from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class ParameterNames:
    """Applies transformers' own loading rules: renamings, and conversions such as stacking MoE experts."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = dict.fromkeys(model.state_dict(), True)
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._targets: dict[str, tuple[str, str | None]] = {}

    def target(self, stored: str) -> tuple[str, str | None]:
        """Returns a checkpoint tensor's parameter name, and the source pattern of its conversion if it has one."""
        if stored not in self._targets:
            prefix = self._model.base_model_prefix
            self._targets[stored] = rename_source_key(
                stored, self._renamings, self._converters, prefix, self._parameters
            )
        return self._targets[stored]

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns checkpoint tensors renamed and converted to the module's parameters."""
        parameters = {self.target(name)[0]: t for name, t in tensors.items() if self.target(name)[1] is None}
        conversions: dict[str, Any] = {}
        for name in sorted((name for name in tensors if self.target(name)[1]), key=dot_natural_key):
            target, pattern = self.target(name)
            if target not in conversions:
                conversions[target] = deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
            conversions[target].add_tensor(target, name, pattern, tensors[name])
        for target, conversion in conversions.items():
            converted = conversion.convert(target, model=self._model, config=self._model.config)
            parameters |= {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
        return parameters

    def revert(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the module's parameters converted back to the checkpoint's names and layout."""
        return dict(revert_weight_conversion(self._model, parameters))
