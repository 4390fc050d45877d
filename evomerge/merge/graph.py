"""Represents a merge as a graph of named models: the sources, and the stages that are made from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from evomerge.checkpoint.architecture import is_before_the_layers
from evomerge.checkpoint.compatibility import check_same_depth
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.restacking import check_movable
from evomerge.checkpoint.tensors import TensorKey
from evomerge.errors import InputError, error_context
from evomerge.merge.blending import resolve_blend
from evomerge.merge.lazy import LazyLayer, LazyModel, LazyTensor, MergedTensor
from evomerge.merge.saved import FORMAT, Blend, Fit, LayerPath, SavedMerge, SavedStage, stages_with_a_path
from evomerge.merge.sources import Sources


@dataclass(frozen=True)
class MergeGraph:
    """Turns the stages of a merge into lazy models. Adding a stage gives a new graph."""

    sources: Sources
    stages: tuple[SavedStage, ...]
    models: Mapping[str, LazyModel]  # by the name of a source or a stage

    @classmethod
    def of(cls, sources: Sources, stages: Iterable[SavedStage] = ()) -> "MergeGraph":
        """Returns the graph of these stages, each of which may use the sources and the stages before it."""
        graph = cls(sources, (), sources.models)
        for stage in stages:
            with error_context(f"stage '{stage.name}'"):
                graph = graph.with_stage(stage)
        return graph

    @classmethod
    def of_saved(cls, merge: SavedMerge) -> "MergeGraph":
        """Opens the sources of a saved merge, and returns its graph."""
        return cls.of(Sources(open_sources(merge.sources), merge.output, merge.base), merge.stages)

    @property
    def result(self) -> LazyModel:
        """Returns the model of the last stage, as it would be written."""
        return self.sources.folded(self.models[self.stages[-1].name])

    @property
    def unchanged_source(self) -> str | None:
        """Returns the name of the source that the result is identical to, or None if there is none."""
        result = self.result
        return next((name for name, model in self.sources.models.items() if model == result), None)

    def with_stage(self, stage: SavedStage) -> "MergeGraph":
        """Returns this graph with one more stage."""
        return MergeGraph(self.sources, (*self.stages, stage), {**self.models, stage.name: self.resolve(stage)})

    def to_saved(self, *further: SavedStage) -> SavedMerge:
        """Returns what `merge.yaml` holds for this graph and any further stages."""
        sources, stages = self.sources, (*self.stages, *further)
        return SavedMerge.model_construct(
            format=FORMAT, sources=sources.locations, base=sources.base, stages=stages, output=sources.output
        )

    def resolve(self, stage: SavedStage) -> LazyModel:
        """Returns the model that a stage describes. Its hop scales are not yet folded into its weights."""
        if isinstance(stage, Blend):
            return self._blend(stage)
        return self._path(stage) if isinstance(stage, LayerPath) else self.models[stage.model]

    def as_written(self, stage: SavedStage) -> LazyModel:
        """Returns the model of a stage with exactly the tensors that would be written."""
        return self.sources.folded(self.resolve(stage))

    def first_with_a_path(self, names: Iterable[str]) -> str | None:
        """Returns the first of these names whose model has a layer path. A blend keeps that path and its scales."""
        with_a_path = stages_with_a_path(self.stages)
        return next((name for name in names if name in with_a_path), None)

    def _path(self, path: LayerPath) -> LazyModel:
        check_movable(self.sources.config)
        layers: list[LazyLayer] = []
        for hop in path.path:
            if hop.layer >= len(self.models[hop.model].layers):
                raise InputError(f"'{hop.model}' has no layer {hop.layer}")
            layer = self.models[hop.model].layers[hop.layer]._replace(scale=hop.scale)
            if weight := (path.blend_next or {}).get(len(layers)):
                following = self.models[hop.model].layers[hop.layer + 1 :]
                if not following or not layer.is_like(following[0]):
                    raise InputError(f"no layer of the same design follows layer {hop.layer} of '{hop.model}'")
                layer = _blended(layer, following[0], weight)
            layers.append(_corrected(layer, len(layers), path.fit) if path.fit else layer)
        pairs = zip(self.models[path.ends].ends, self.models[path.exit or path.ends].ends, strict=True)
        ends = tuple(first if is_before_the_layers(first[0]) else last for first, last in pairs)
        return LazyModel(ends, tuple(layers))

    def _blend(self, blend: Blend) -> LazyModel:
        with_a_path = self.first_with_a_path(blend.models)
        if with_a_path is None and blend.layers is None:
            check_same_depth({name: len(self.models[name].layers) for name in blend.inputs})
        return resolve_blend(blend, self.models, with_a_path)


def _blended(layer: LazyLayer, other: LazyLayer, weight: float) -> LazyLayer:
    settings = ("weight", (1 - weight, weight)), ("normalize", False)
    pairs = zip(layer.lazy_tensors, other.lazy_tensors, strict=True)
    blended = tuple((role, MergedTensor("linear", None, (a, b), settings, (0, 0))) for (role, a), (_, b) in pairs)
    return layer._replace(lazy_tensors=blended)


def _corrected(layer: LazyLayer, slot: int, fit: Fit) -> LazyLayer:
    def corrected(role: str, lazy: LazyTensor) -> LazyTensor:
        correction = fit.correction(str(TensorKey(slot, role)), lazy.shape)
        return (
            MergedTensor("passthrough", None, (lazy,), (("weight", (1.0,)),), (0,), correction) if correction else lazy
        )

    return layer._replace(lazy_tensors=tuple((role, corrected(role, lazy)) for role, lazy in layer.lazy_tensors))
