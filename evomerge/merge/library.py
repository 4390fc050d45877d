"""The models that a merge can name, and how a step of a merge becomes a model."""

from collections.abc import Iterable

import torch

from evomerge.checkpoint.alignment import align
from evomerge.checkpoint.compatibility import check_same_depth
from evomerge.checkpoint.layer_config import check_movable, layer_traits, restacked, with_layer_lists
from evomerge.checkpoint.location import Location, file_stamp
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import Output
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import is_before_the_layers
from evomerge.errors import InputError, blaming
from evomerge.merge.blending import blended
from evomerge.merge.description import FORMAT, Blend, Merge, Route, Step
from evomerge.merge.folding import fold_scales
from evomerge.merge.terms import Layer, Model, Term


class Library:
    """The sources, and the winner of each stage so far. All its models share the result's vocabulary and head."""

    def __init__(self, sources: dict[str, Source], output: Output, base: str | None = None) -> None:
        self.like, self.base = output.like or next(iter(sources)), base
        self.dtype: torch.dtype = getattr(torch, output.dtype) if output.dtype else sources[self.like].dtype
        self.output = output.model_copy(update={"like": self.like, "dtype": str(self.dtype).removeprefix("torch.")})
        self.originals, self.sources = sources, align(sources, self.output, base)
        self.template = self.sources[self.like]
        self.config = with_layer_lists(self.template.config)
        self.models = {name: self._model_of(source) for name, source in self.sources.items()}
        self.steps: list[Step] = []
        self._routed: set[str] = set()

    @classmethod
    def of_merge(cls, merge: Merge) -> "Library":
        library = cls(open_sources(merge.sources), merge.output, merge.base)
        for step in merge.stages:
            with blaming(f"stage '{step.name}'"):
                library.add(step)
        return library

    @classmethod
    def of_checkpoint(cls, location: Location, base: Location | None = None) -> "Library":
        return cls(open_sources({str(location): location}, base), Output())

    @property
    def locations(self) -> dict[str, Location]:
        return {name: source.location for name, source in self.sources.items()}

    @property
    def result(self) -> Model:
        """The last model, as it would be written."""
        return self.folded(next(reversed(self.models.values())))

    @property
    def unchanged_source(self) -> str | None:
        """The source whose weights the result has, if it is no merge at all."""
        result = self.result
        return next((name for name in self.sources if self.models[name] == result), None) if self.steps else None

    def check_unchanged(self) -> None:
        """Raises if a source's file was written to or removed since it was opened."""
        for name, source in self.originals.items():
            if changed := [file for file, stamp in source.stamps.items() if file_stamp(file) != stamp]:
                raise InputError(
                    f"{changed[0]}, of the source '{name}', changed while it was in use. Nothing computed since is "
                    "kept; once the file is as it was, the same command goes on from here"
                )

    def original(self, name: str) -> Model:
        """A source as it was published: with its own vocabulary, and to be run under its own config."""
        return self._model_of(self.originals[name])._replace(owner=name)

    def add(self, step: Step) -> None:
        self.models[step.name] = self.resolve(step)
        self.steps.append(step)
        if isinstance(step, Route) or self._routed.intersection(step.inputs):
            self._routed.add(step.name)

    def describe(self, *further: Step) -> Merge:
        stages = (*self.steps, *further)
        return Merge(format=FORMAT, sources=self.locations, base=self.base, stages=stages, output=self.output)

    def resolve(self, step: Step) -> Model:
        if isinstance(step, Blend):
            return self._blend(step)
        return self._route(step) if isinstance(step, Route) else self.models[step.model]

    def folded(self, model: Model) -> Model:
        return fold_scales(model, self.config["model_type"])

    def form_of(self, model: Model) -> Source:
        """A source with the config, tensor names and tokenizer that this model is run and written with."""
        if model.owner is not None:
            return self.originals[model.owner]
        if model.origins == list(range(self.template.depth)):
            return self.template
        return self.template._replace(config=restacked(self.config, [layer.traits for layer in model.layers]))

    def first_routed(self, names: Iterable[str]) -> str | None:
        """The first of these that has a searched path. A blend of them keeps that path and its scales."""
        return next((name for name in names if name in self._routed), None)

    def _model_of(self, source: Source) -> Model:
        config = self.config if source.depth == self.template.depth else with_layer_lists(source.config)
        terms: dict[int | None, list[tuple[str, Term]]] = {}
        for key in sorted(source.tensors, key=lambda key: key.role):
            terms.setdefault(key.layer, []).append((key.role, source.tensors[key]))
        layers = (Layer(tuple(terms[index]), index, layer_traits(config, index)) for index in range(source.depth))
        return Model(tuple(terms[None]), tuple(layers))

    def _route(self, route: Route) -> Model:
        check_movable(self.config)
        layers: list[Layer] = []
        for hop in route.path:
            if hop.layer >= len(self.models[hop.model].layers):
                raise InputError(f"'{hop.model}' has no layer {hop.layer}")
            layers.append(self.models[hop.model].layers[hop.layer]._replace(scale=hop.scale))
        pairs = zip(self.models[route.ends].ends, self.models[route.exit or route.ends].ends, strict=True)
        return Model(tuple(first if is_before_the_layers(first[0]) else last for first, last in pairs), tuple(layers))

    def _blend(self, blend: Blend) -> Model:
        routed = self.first_routed(blend.models)
        if routed is None and blend.layers is None:
            check_same_depth({name: len(self.models[name].layers) for name in blend.inputs})
        return blended(blend, self.models, routed)
