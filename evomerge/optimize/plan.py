"""The plan of a search, and what follows from it before any weights load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from evomerge.engine.memory_plan import Workload
from evomerge.engine.requests import GenerateRequest
from evomerge.errors import ErrorCollector, InputError, ValidationIssue, error_context
from evomerge.fitness import chat_task
from evomerge.fitness.chat_task import ChatTask
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.task import Task
from evomerge.merge.blending import freeze_pattern
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, SavedMerge, stages_with_a_path
from evomerge.merge.sources import Sources
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.spaces import SPACES
from evomerge.optimize.stage import Stage

_DOCUMENTS_MEASURED = 512


@dataclass(frozen=True)
class SearchPlan:
    """Holds what a recipe asks for, with its sources opened and its tasks loaded."""

    sources: Sources
    models: Sequence[str]  # the recipe's models; the base is among them only if it is listed there
    baselines: Mapping[str, Baseline]  # the models and the base, as published
    stages: Sequence[Stage]
    tasks: Sequence[Task]
    stage_tasks: Mapping[str, Sequence[Task]]
    minutes: float | None
    seed: int
    is_default: bool  # the recipe asks for the default search
    is_output_free: bool  # it does not say whose config or tokenizer the result takes
    chat_task: ChatTask | None = None  # still to be loaded

    def with_chat_task(self, evaluator: Evaluator) -> "SearchPlan":
        """Returns the plan with the task that keeps chat, if it needs one, among the recipe's tasks."""
        if self.chat_task is None:
            return self
        tasks = [*self.tasks, self.chat_task.load(evaluator, self.baselines[self.chat_task.teacher], self.seed)]
        by_stage = {stage.name: self.stage_tasks[stage.name] if stage.fitness else tasks for stage in self.stages}
        return replace(self, tasks=tasks, stage_tasks=by_stage, chat_task=None)

    def starting_from(self, merge: Path) -> "SearchPlan":
        """Returns the plan in which each stage starts from what it had found in this saved merge, if anything."""
        found = {stage.name for stage in SavedMerge.read(merge).stages if stage.space != "unchanged"}
        stages = [stage.model_copy(update={"start": merge}) if stage.name in found else stage for stage in self.stages]
        return replace(self, stages=stages)

    def every_task(self) -> list[Task]:
        """Returns the recipe's tasks, and those of single stages."""
        return list(dict.fromkeys(task for each in (self.tasks, *self.stage_tasks.values()) for task in each))

    def depths(self) -> dict[str, int]:
        """Returns the most layers that each source, and the winner of each stage, can have."""
        depths = {name: len(model.layers) for name, model in self.sources.models.items()}
        for stage in self.stages:
            depths[stage.name] = SPACES[stage.space].most_layers(stage, [depths[name] for name in stage.inputs])
        return depths

    def workload(self) -> Workload:
        """Returns what the most demanding stage asks of the memory."""
        depths = self.depths()
        # An aligned path takes each depth from one input, and so is no larger than one model.
        stacked = [stage for stage in self.stages if stage.order == "stacked"]
        layers = [min(depths[stage.name], sum(depths[name] for name in stage.inputs)) for stage in stacked]
        statistics = max(METHODS[stage.method].statistic_bytes * len(stage.inputs) for stage in self.stages)
        workload = workload_of(self.every_task())
        if self.chat_task:
            lengths = [*workload.sequence_lengths, *[chat_task.MAX_LENGTH] * chat_task.PROMPTS]
            workload = workload._replace(sequence_lengths=lengths)
        return workload._replace(path_layers=max(layers, default=0), statistic_bytes=statistics)

    def plain_merges(self, name: str) -> dict[str, Blend]:
        """Returns the merges that people try before they search, each as a stage of this name."""
        models, base = self.models, self.sources.base
        depths = {len(self.sources.models[each].layers) for each in [*models, base or models[0]]}
        if len(models) < 2 or len(depths) > 1:
            return {}
        average = Blend(name=name, method="linear", models={each: {} for each in models})
        if base is None:
            return {"plain average": average}
        halves = {each: {"density": 0.5} for each in models}
        return {
            "plain average": average,
            "plain sum": average.model_copy(update={"method": "task_arithmetic", "base": base}),
            "plain TIES": Blend(name=name, method="ties", base=base, parameters={"normalize": True}, models=halves),
        }

    def may_win_as_published(self) -> list[str]:
        """Returns the sources that the result's tokenizer would change, and that would not lose its chat template."""
        must_chat = self.sources.template.aux_files.chat_template is not None
        return [
            name
            for name, baseline in self.baselines.items()
            if self.is_output_free and baseline.tokenizer
            if self.sources.originals[name].aux_files.chat_template or not must_chat
        ]


def check_stages(stages: Sequence[Stage], sources: Sources, faults: ErrorCollector) -> None:
    """Raises if the sources' headers alone show that a stage would fail later."""
    with_a_path, tensors = stages_with_a_path(stages), [str(key) for key in sources.template.tensors]
    for index, stage in enumerate(stages):
        with faults.at("stages", index, "optimizer"):
            if (package := OPTIMIZERS[stage.optimizer].needs) and not find_spec(package):
                raise InputError(f"`optimizer: {stage.optimizer}` needs {package}: run `pip install {package}`")
        with faults.at("stages", index, "start"), error_context(f"stage '{stage.name}'"):
            if (saved := stage.saved_start()) and saved.space not in (stage.space, "unchanged"):
                raise InputError(f"it searches {stage.space}, but the merge that it starts from is {saved.space}")
        with faults.at("stages", index), error_context(f"stage '{stage.name}'"):
            SPACES[stage.space].check(stage, sources, follows_a_path=not with_a_path.isdisjoint(stage.inputs))
        unmatched = {
            "freeze": [each for each in stage.freeze if not any(map(freeze_pattern([each]).search, tensors))],
            "filters": [each for each in stage.filters if not any(each in name for name in tensors)],
        }
        for key, patterns in unmatched.items():
            for pattern in patterns:
                message = f"no tensor's name contains '{pattern}'; they look like {tensors[len(tensors) // 2]}"
                faults.found.append(ValidationIssue(("stages", index, key), message))


def workload_of(tasks: Iterable[Task]) -> Workload:
    """Returns what the generation requests of one candidate ask of the memory."""
    asked = [
        request
        for task in tasks
        for document in max(task.documents, task.holdout, key=len)[: 1 if task.has_images else _DOCUMENTS_MEASURED]
        if document.lm_task.output_type == "generate_until"
        for requests in document.requests()
        for request in requests
        if isinstance(request, GenerateRequest)
    ]
    longest = max((request.max_tokens for request in asked), default=0)
    return Workload([request.length for request in asked], longest_answer=longest)
