"""Splits a transformers model into embedding, layers and head, so that the caller picks the layers and weights."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from evomerge.checkpoint.architecture import hf_config, key_shape, layer_config
from evomerge.checkpoint.parameter_names import ParameterNames
from evomerge.checkpoint.tensors import TensorKey, TensorNames
from evomerge.engine.fit.runner import find_linear_modules
from evomerge.engine.native.attention import IMPLEMENTATION, AttentionContext, current_attention
from evomerge.engine.native.packed_linear import allow_packing
from evomerge.errors import InputError
from evomerge.merge.compiling import Compiled, require_compiled
from evomerge.merge.lazy import LazyLayer, LazyTensor, LazyTensors

Fetch = Callable[[LazyTensor], Tensor]
Parameters = dict[str, Tensor]
LayerArguments = list[tuple[tuple[Any, ...], dict[str, Any]]]  # what transformers passes to each layer


class BoundLayer(NamedTuple):
    """Holds the index of the module that runs a layer, the layer's weights, and the factor on its input."""

    module: int
    parameters: Parameters
    scale: float | Tensor


class LayerwiseModel:
    """Wraps a transformers model without weights, and runs its embedding, layers and head with given weights."""

    def __init__(
        self,
        config: dict[str, Any],
        naming: TensorNames,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool = False,
        may_use_kernel: bool = True,
    ) -> None:
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(hf_config(config), dtype=dtype, attn_implementation=IMPLEMENTATION)
        model.tie_weights()
        model.config.pad_token_id = None  # or GPT-2 looks for padding to warn of, which synchronizes with the GPU
        for module in model.eval().modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.device, self.dtype, self._may_use_kernel = device, dtype, may_use_kernel
        if device.type == "cpu":
            allow_packing(model)
        self.key_shape = key_shape(model.config)
        self.width = int(model.config.hidden_size)
        self._model, self._naming, self._names = model, naming, ParameterNames(model)

        self._stack, layers = next((n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList))
        self._traits = [layer_config(config, index) for index in range(len(layers))]
        call = Compiled(_call_compiled, options={"deterministic": True}) if compiled else None
        self._layers = [_Runner(layer, call) for layer in layers]
        self._linear_modules: dict[int, dict[str, nn.Module]] = {}
        self._stub = _LayerStub(len(layers))
        model.set_submodule(self._stack, nn.ModuleList([self._stub] * len(layers)))

        self._outside_layers = set(model.state_dict())  # a checkpoint may hold more, such as a prediction head
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._embedding = names[model.get_input_embeddings().weight]
        self._head = names[model.get_output_embeddings().weight]

    def converts(self, layer: LazyLayer) -> bool:
        """Returns whether binding this layer copies its tensors into another layout, as stacking experts does."""
        return any(self._names.target(self._naming.name(TensorKey(0, role)))[1] for role, _ in layer.lazy_tensors)

    def bind_entry(self, ends: LazyTensors, fetch: Fetch) -> Parameters:
        """Returns the parameters for `embed`: all those outside the layers, except an untied LM head."""
        return self._bind_ends(ends, fetch, unused=self._head)

    def bind_exit(self, ends: LazyTensors, fetch: Fetch) -> Parameters:
        """Returns the parameters for `compute_logits`: all those outside the layers, except untied input embeddings."""
        return self._bind_ends(ends, fetch, unused=self._embedding)

    def bind_layer(self, layer: LazyLayer, fetch: Fetch) -> BoundLayer:
        """Fetches a layer's weights, and returns them paired with a module of the same kind of layer."""
        module = self._module_for(layer)
        stored = {self._naming.name(TensorKey(module, role)): fetch(lazy) for role, lazy in layer.lazy_tensors}
        prefix = f"{self._stack}.{module}"
        parameters = {"layer" + name.removeprefix(prefix): t for name, t in self._names.convert(stored).items()}
        return BoundLayer(module, parameters, layer.scale)

    def linear_modules(self, layer: LazyLayer) -> dict[str, nn.Module]:
        """Returns, by the role of its weight, each module of this layer that multiplies by one stored matrix."""
        if (module := self._module_for(layer)) not in self._linear_modules:
            targets = {
                role: self._names.target(self._naming.name(TensorKey(module, role))) for role, _ in layer.lazy_tensors
            }
            names = {
                role: name.removeprefix(f"{self._stack}.{module}.")
                for role, (name, converted) in targets.items()
                if not converted
            }
            self._linear_modules[module] = find_linear_modules(self._layers[module].layer, names)
        return self._linear_modules[module]

    def unbind(self, module: int, parameters: Parameters) -> dict[str, Tensor]:
        """Converts tensors shaped like a layer's parameters back to the checkpoint's layout, keyed by role.

        A role is a tensor's name within its layer.
        """
        named = {f"{self._stack}.{module}{name.removeprefix('layer')}": t for name, t in parameters.items()}
        return {self._naming.key(name).role: tensor for name, tensor in self._names.revert(named).items()}

    def embed(self, entry: Parameters, tokens: Tensor, positions: Tensor) -> tuple[Tensor, LayerArguments]:
        """Returns the hidden states before the first layer, [1, tokens, width], and each layer's other arguments."""
        self._stub.calls, self._stub.output = [], None
        with suppress(_StopForward):
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
            functional_call(self._model, entry, kwargs=inputs)
        calls, self._stub.calls = self._stub.calls, []
        return calls[0][0][0], [(args[1:], kwargs) for args, kwargs in calls]

    def run_layer(
        self, layer: BoundLayer, hidden: Tensor, calls: LayerArguments, attention: AttentionContext
    ) -> Tensor:
        """Multiplies the hidden states by the layer's scale, runs the layer on them, and returns its output."""
        if isinstance(layer.scale, Tensor) or layer.scale != 1:
            hidden = hidden * layer.scale
        token = current_attention.set(attention._replace(may_use_kernel=self._may_use_kernel))
        try:
            runner = self._layers[layer.module]
            return functional_call(runner, layer.parameters, (hidden, *calls[layer.module]), tie_weights=False)
        finally:
            current_attention.reset(token)

    def compute_logits(self, exit_: Parameters, hidden: Tensor) -> Tensor:
        """Returns the logits for any rows of the last layer's output, from [rows, width] to [rows, vocabulary]."""
        self._stub.output = hidden[None]
        positions = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        inputs = {"inputs_embeds": hidden[None], "position_ids": positions, "use_cache": False}
        logits = functional_call(self._model, exit_, kwargs=inputs).logits[0]
        self._stub.output = None
        return logits

    def _module_for(self, layer: LazyLayer) -> int:
        if layer.origin < len(self._traits) and self._traits[layer.origin] == layer.traits:
            return layer.origin
        if layer.traits not in self._traits:
            raise InputError(f"the model that `output.like` names has no layer with {dict(layer.traits)}")
        return self._traits.index(layer.traits)

    def _bind_ends(self, ends: LazyTensors, fetch: Fetch, unused: str) -> Parameters:
        lazy_tensors = {self._names.target(self._naming.name(TensorKey(None, role)))[0]: lazy for role, lazy in ends}
        if self._head != self._embedding:
            del lazy_tensors[unused]
        return {name: fetch(lazy) for name, lazy in lazy_tensors.items() if name in self._outside_layers}


class _StopForward(Exception):
    """Ends the model's forward pass once the arguments of every layer are recorded."""


class _LayerStub(nn.Module):
    """Replaces the model's layers. It records their arguments, or returns hidden states computed elsewhere."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.calls: LayerArguments = []
        self.output: Tensor | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.output is not None:
            return self.output
        self.calls.append((args, kwargs))
        if len(self.calls) == self.depth:
            raise _StopForward
        return args[0]


class _Runner(nn.Module):
    def __init__(self, layer: nn.Module, compiled: Compiled[Tensor] | None) -> None:
        super().__init__()
        self.layer, self.compiled = layer, compiled

    def forward(self, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if self.compiled is None or torch.is_grad_enabled():
            return self.layer(hidden, *args, **kwargs)
        for tensor in tree_leaves((hidden, args, kwargs)):
            if isinstance(tensor, Tensor) and tensor.shape[:2] == hidden.shape[:2]:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return self.compiled(self.layer, hidden, args, kwargs, fallback=lambda: self.layer(hidden, *args, **kwargs))


def _call_compiled(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    require_compiled(torch.compiler.is_compiling())
    return layer(hidden, *args, **kwargs)
