"""Runs requests on whole transformers models, for what the native backend does not support."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from evomerge.checkpoint.architecture import can_fold_scales, is_causal_lm
from evomerge.checkpoint.source import Source
from evomerge.engine.fit.runner import LayerRunner
from evomerge.engine.hf.generation import generate
from evomerge.engine.hf.gradient import compute_gradient
from evomerge.engine.hf.layer_runner import TransformersLayerRunner
from evomerge.engine.hf.loading import load_hf_model, spread_placement
from evomerge.engine.hf.resident_model import ResidentModel
from evomerge.engine.hf.scoring import can_share_prefixes, score
from evomerge.engine.hf.vlm_runner import VLMRunner
from evomerge.engine.requests import (
    Completion,
    GenerateRequest,
    Gradient,
    GradientRequest,
    LoglikelihoodRequest,
    ModelOutput,
    RequestsByKind,
    Shards,
    as_loglikelihoods,
)
from evomerge.engine.stop_checker import StopChecker
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.lazy import LazyModel
from evomerge.merge.sources import Sources


class TransformersBackend:
    """Keeps one transformers model on the device, merges each candidate into it, and runs transformers' own code."""

    holds_the_model = True

    def __init__(self, sources: Sources, tokenizer: Any, weight_cache: WeightCache) -> None:
        self._sources, self._weight_cache = sources, weight_cache
        self._resident: ResidentModel | None = None
        self.supports_gradients = self._fits(sources.models[sources.like])
        # Keyed by the source whose tokenizer a model uses; None stands for the merged model's tokenizer.
        self._stop_checkers: dict[str | None, StopChecker] = {
            None: StopChecker(tokenizer, sources.template.generation_config)
        }

    def supports(self, models: Sequence[LazyModel], shards: Shards) -> bool:
        """Returns True, because this backend is the fallback for everything."""
        return True

    @torch.no_grad()
    def run(self, models: Sequence[LazyModel], shards: Shards) -> Iterator[ModelOutput]:
        """Yields each model's output in turn."""
        yield from (self._output(model, RequestsByKind(shards)) for model in models)

    def gradient(self, model: LazyModel, request: GradientRequest, saves_memory: bool) -> Gradient:
        """Returns the gradient. Its memory follows from the plan's batch size, whatever `saves_memory` says."""
        resident = self._update(model, self._template(model, has_images=False))
        learns_scales = can_fold_scales(self._sources.config["model_type"])
        return compute_gradient(resident, model, request, self._weight_cache, learns_scales)

    def layer_runner(self, model: LazyModel, is_reused: bool, saves_memory: bool) -> LayerRunner:
        """Merges the model into the resident one, and returns its runner."""
        return TransformersLayerRunner(self._update(model, self._template(model, has_images=False)), model)

    def second_runner(self, model: LazyModel) -> LayerRunner:
        """Returns a runner of another copy of the model."""
        template = self._template(model, has_images=False)
        return TransformersLayerRunner(ResidentModel(template, model, self._weight_cache), model)

    def release(self) -> None:
        """Frees the resident model."""
        self._resident = None

    def _output(self, model: LazyModel, requests: RequestsByKind) -> ModelOutput:
        began = time.perf_counter()
        prompts, batch_tokens = requests.shards_of(GenerateRequest), self._weight_cache.plan.chunk_tokens // 2
        has_images = any(request.multimodal for shard in prompts for request in shard)
        template = self._template(model, has_images)
        if model.owner not in self._stop_checkers:
            self._stop_checkers[model.owner] = StopChecker(template.tokenizer(), template.generation_config)
        stop_checker, completions = self._stop_checkers[model.owner], list[Completion | None]()
        texts_to_score = requests.shards_of(LoglikelihoodRequest)
        shares_prefixes = any(texts_to_score) and not has_images and self._shares_prefixes
        with self._loaded(model, template) as loaded:
            merge_seconds = time.perf_counter() - began
            vlm_runner = VLMRunner(loaded, template.aux_files) if has_images else None
            for shard in prompts:
                texts = [request for request in shard if not request.multimodal]
                with_images = [request for request in shard if request.multimodal]
                by_request = dict(zip(texts, generate(loaded, texts, stop_checker, batch_tokens), strict=True))
                by_request |= zip(with_images, vlm_runner.generate(with_images) if vlm_runner else [], strict=True)
                completions += [by_request[request] for request in shard]
            scored = [score(loaded, shard, batch_tokens, shares_prefixes) for shard in texts_to_score]
        likelihoods = [*chain.from_iterable(as_loglikelihoods(*each) for each in scored)]
        responses = requests.in_order({LoglikelihoodRequest: likelihoods, GenerateRequest: completions})
        return ModelOutput(responses, time.perf_counter() - began, merge_seconds)

    @cached_property
    def _shares_prefixes(self) -> bool:
        """Returns whether the architecture passes the trial, which is on a source so that all workers agree."""
        model = self._sources.models[self._sources.like]
        with self._loaded(model, self._template(model, has_images=False)) as loaded:
            return can_share_prefixes(loaded)

    def _template(self, model: LazyModel, has_images: bool) -> Source:
        """Returns the model's template, without its vision tower if the language model can run alone."""
        template = self._sources.template_for(model)
        needs_tower = template.vlm and (has_images or not is_causal_lm(template.config))
        return template if needs_tower else template._replace(vlm=None)

    def _fits(self, model: LazyModel) -> bool:
        plan = self._weight_cache.plan
        return plan.device.type != "cuda" or (not plan.spread and model.size * plan.dtype.itemsize <= plan.live)

    @contextmanager
    def _loaded(self, model: LazyModel, template: Source) -> Iterator[Any]:
        """Yields the transformers model: the resident one, or else one that is spread over the GPUs and the host."""
        if self._fits(model):
            resident = self._update(model, template)
            with resident.scaled([layer.scale for layer in model.layers]):
                yield resident.module
        else:
            self.release()
            plan, folded = self._weight_cache.plan, dict(self._sources.folded(model).items())
            config, named = template.whole(folded)
            tensors = {name: self._weight_cache.tensor(lazy).cpu() for name, lazy in named.items()}
            yield load_hf_model(config, tensors, plan.dtype, **spread_placement(plan))

    @torch.no_grad()
    def _update(self, model: LazyModel, template: Source) -> ResidentModel:
        if self._resident and self._resident.accepts(template, model):
            self._resident.update(model)
        else:
            self.release()
            self._resident = ResidentModel(template, model, self._weight_cache)
        return self._resident
