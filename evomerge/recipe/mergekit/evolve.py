"""Translates a mergekit-evolve config into a recipe."""

import re
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from evomerge.checkpoint.location import Location, short_names
from evomerge.checkpoint.output import UNION
from evomerge.merge.methods import METHODS
from evomerge.recipe.mergekit.config import MergekitSettings, ModelReference, Vocabulary
from evomerge.recipe.mergekit.parameters import default_rescale
from evomerge.recipe.recipe import BASE

EVOLVE_KEY = "genome"
_NORMALIZED = ("linear", "ties", "dare_ties")
_LOWER_IS_BETTER = re.compile(r"perplexity|bits_per_byte|loss|brier|^(ter|wer|cer)\b")


class _Genome(MergekitSettings):
    models: list[ModelReference] = Field(min_length=1)
    merge_method: Literal["linear", "task_arithmetic", "ties", "dare_ties", "slerp"]
    base_model: ModelReference | None = None
    tokenizer_source: Vocabulary | None = None
    layer_granularity: NonNegativeInt = 0
    normalize: bool | None = None
    allow_negative_weights: bool = False
    filters: list[str] | None = None
    smooth: bool = False

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.merge_method == "slerp" and len(self.models) != 2:
            raise ValueError("merge_method: slerp is supported for two models; a recipe can search multislerp for more")
        if METHODS[self.merge_method].base == "required" and self.base_model is None:
            raise ValueError(f"{self.merge_method} needs a 'base_model'")
        return self


class _Task(MergekitSettings):
    name: str
    weight: float = 1.0
    metric: str = "acc,none"

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _sign_suits_the_metric(self) -> Self:
        if self.weight < 0 and not _LOWER_IS_BETTER.search(self.metric):
            raise ValueError(f"a negative 'weight' is supported only where lower is better, and not for {self.metric}")
        return self


class EvolveConfig(MergekitSettings):
    """Holds a mergekit-evolve config, and refuses the settings that a recipe cannot express."""

    genome: _Genome
    tasks: list[_Task] = Field(min_length=1)
    limit: int | None = None
    num_fewshot: int | None = None
    shuffle: bool = False  # has no effect: documents are always shuffled
    random_init: bool = False
    apply_chat_template: bool = True
    fewshot_as_multiturn: bool = True

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.random_init:
            raise ValueError("'random_init' is not supported: a search starts from its best guess")
        if self.apply_chat_template and not self.fewshot_as_multiturn and self.num_fewshot != 0:
            raise ValueError("`fewshot_as_multiturn: false` is supported only with `num_fewshot: 0`")
        return self

    def as_recipe(self) -> dict[str, Any]:
        """Returns the equivalent recipe, with one parameter-space stage, as plain values."""
        genome, method = self.genome, METHODS[self.genome.merge_method]
        inputs = [each for each in genome.models if method.base == "unused" or each != genome.base_model]
        source = genome.tokenizer_source
        named = list(inputs)
        if isinstance(source, Location) and source not in (*inputs, genome.base_model):
            named.append(source)
        models: dict[str, Any] = dict(zip(short_names(named, [BASE, UNION, "blend"]), named, strict=True))
        stage: dict[str, Any] = {"name": "blend", "space": "parameters", "method": genome.merge_method}
        stage |= {"models": list(models)[: len(inputs)], "genes": genome.layer_granularity or "model"}
        stage |= {"filters": genome.filters or [], "smooth": genome.smooth and bool(genome.layer_granularity)}
        if "normalize" in method.parameters:
            stage["normalize"] = genome.merge_method in _NORMALIZED if genome.normalize is None else genome.normalize
            stage["bounds"] = [-2 if genome.allow_negative_weights else 0, 2]
        if "rescale" in method.parameters:
            stage["parameters"] = {"rescale": default_rescale(genome.merge_method)}

        like = BASE if genome.base_model else next(iter(models))
        output = {"like": like, "dtype": "bfloat16"}
        if source is not None:
            output["tokenizer"] = UNION if source == UNION else next((n for n in models if models[n] == source), like)
        tasks = [{"name": task.name, "weight": abs(task.weight), "metric": task.metric} for task in self.tasks]
        fitness = {
            "tasks": tasks,
            "limit": self.limit,
            "num_fewshot": self.num_fewshot,
            "chat": self.apply_chat_template,
        }
        return {
            "base": genome.base_model and genome.base_model.as_written(),
            "models": {name: location.as_written() for name, location in models.items()},
            "fitness": fitness,
            "stages": [stage],
            "output": output,
            "keep_chat": False,
        }
