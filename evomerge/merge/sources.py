"""Holds the source models of a merge, aligned to one vocabulary and to either tied or untied heads."""

from collections.abc import Mapping

import torch

from evomerge.checkpoint.alignment import align
from evomerge.checkpoint.architecture import config_for_layers, layer_config, with_layer_lists
from evomerge.checkpoint.location import Location, file_stamp
from evomerge.checkpoint.output import Output
from evomerge.checkpoint.source import Source
from evomerge.errors import InputError
from evomerge.merge.folding import fold_scales
from evomerge.merge.lazy import LazyLayer, LazyModel, LazyTensor


class Sources:
    """Holds the opened sources as lazy models. Nothing in it changes during a search.

    `originals` are as published, and `aligned` have the result's vocabulary. `template` is the source that
    `output.like` names, with the result's config and tokenizer.
    """

    def __init__(self, originals: dict[str, Source], output: Output, base: str | None = None) -> None:
        self.like, self.base = output.like or next(iter(originals)), base
        self.dtype: torch.dtype = getattr(torch, output.dtype) if output.dtype else originals[self.like].dtype
        self.output = output.model_copy(update={"like": self.like, "dtype": str(self.dtype).removeprefix("torch.")})
        self.originals, self.aligned = originals, align(originals, self.output, base)
        self.template = self.aligned[self.like]
        self.config = with_layer_lists(self.template.config)
        self.models = {name: self._model_of(source) for name, source in self.aligned.items()}

    @property
    def locations(self) -> dict[str, Location]:
        """Returns the location of each source, pinned to its revision or fingerprint."""
        return {name: source.location for name, source in self.aligned.items()}

    def check_unchanged(self) -> None:
        """Raises if a source's file was written to or removed since it was opened."""
        for name, source in self.originals.items():
            if changed := [file for file, stamp in source.stamps.items() if file_stamp(file) != stamp]:
                raise InputError(
                    f"{changed[0]}, of the source '{name}', changed while it was in use. Nothing computed since is "
                    "kept; once the file is as it was, the same command goes on from here"
                )

    def original(self, name: str) -> LazyModel:
        """Returns a source as it was published: with its own vocabulary, and to be run under its own config."""
        return self._model_of(self.originals[name])._replace(owner=name)

    def folded(self, model: LazyModel) -> LazyModel:
        """Returns the model with its hop scales folded into its weights, as it would be written."""
        return fold_scales(model, self.config["model_type"])

    def template_for(self, model: LazyModel) -> Source:
        """Returns a source with the config, tensor names and tokenizer that this model is run and written with."""
        if model.owner is not None:
            return self.originals[model.owner]
        if model.origins == list(range(self.template.depth)):
            return self.template
        return self.template._replace(config=config_for_layers(self.config, [layer.traits for layer in model.layers]))

    def _model_of(self, source: Source) -> LazyModel:
        config = self.config if source.depth == self.template.depth else with_layer_lists(source.config)
        by_layer: dict[int | None, list[tuple[str, LazyTensor]]] = {}
        for key in sorted(source.tensors, key=lambda key: key.role):
            by_layer.setdefault(key.layer, []).append((key.role, source.tensors[key]))
        layers = (LazyLayer(tuple(by_layer[n]), n, layer_config(config, n)) for n in range(source.depth))
        return LazyModel(tuple(by_layer[None]), tuple(layers))


def default_like(sources: Mapping[str, Source], prefers_chat: bool) -> str:
    """Returns the name of the source whose config the result takes by default.

    A vision-language model comes first, then a chat model if `prefers_chat` is set, then the first source.
    """

    def rank(name: str) -> tuple[bool, bool]:
        return sources[name].vlm is not None, prefers_chat and sources[name].aux_files.chat_template is not None

    return max(sources, key=rank)
