"""From the names in a recipe to tasks, with their documents split so that no search sees the holdout."""

from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from evomerge.errors import Faults, InputError, blaming, suggestion
from evomerge.fitness.document import Document
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.own_task import OwnTask
from evomerge.fitness.settings import FitnessSettings, TaskList, TaskSettings
from evomerge.fitness.splitting import shuffled, whole_families
from evomerge.fitness.subject import Subject
from evomerge.fitness.task import Task

_FEWSHOT_SEED = 1234  # lm-eval's, so that prompts are the ones it would use


class TaskLoader:
    def __init__(self, encoder: Encoder, seed: int, allow_code: bool) -> None:
        self._encoder, self._seed, self._allow_code = encoder, seed, allow_code
        self._held_out: set[int] = set()
        self._manager = cache(lambda path, defaults: TaskManager(include_path=path, include_defaults=defaults))

    def load(self, fitness: FitnessSettings) -> list[Task]:
        faults, tasks = Faults(), {}
        for index, settings in enumerate(fitness.filled()):
            with faults.at("fitness", "tasks", index):
                tasks[index] = self._load(settings, fitness.task_path)
        for index, task in tasks.items():
            with faults.at("fitness", "holdout", *[index] * isinstance(fitness.holdout, list)):
                self._hold_out(task, fitness, index)
        for index, task in tasks.items():
            with faults.at("fitness", "tasks", index):
                self._without_holdout(task)
        faults.raise_any()
        return list(tasks.values())

    def load_for_stage(self, fitness: TaskList, task_path: Path | None, stage: int) -> list[Task]:
        """A stage's own tasks. The recipe's must be loaded first, because their holdout stays hidden here too."""
        faults, tasks = Faults(), []
        for index, settings in enumerate(fitness.filled()):
            with faults.at("stages", stage, "fitness", "tasks", index):
                tasks.append(self._without_holdout(self._load(settings, fitness.task_path or task_path)))
        faults.raise_any()
        return tasks

    def _hold_out(self, task: Task, fitness: FitnessSettings, index: int) -> None:
        if isinstance(fitness.holdout, list):
            settings = task.settings.held_out_as(fitness.holdout[index], task.metric)
            task.holdout = self._load(settings, fitness.task_path, for_search=False).documents
        elif fitness.holdout:
            count = max(1, round(fitness.holdout * len(task.documents)))
            task.holdout = task.documents[: whole_families(task.documents, count)]
        self._held_out.update(tie for document in task.holdout for tie in document.ties)

    def _load(self, settings: TaskSettings, path: Path | None, for_search: bool = True) -> Task:
        if settings.uses_chat and not self._encoder.tokenizer.chat_template:
            raise InputError(f"'{settings.name}' needs a chat template; let `output.like` name a model that has one")
        if settings.data is not None:
            members, group = [OwnTask(settings)], None
        else:
            manager = self._find(settings.name, path)
            with blaming(f"the task '{settings.name}' cannot be loaded", Exception):
                loaded = manager.load(settings.name)
            members, group = list(loaded["tasks"].values()), loaded["groups"].get(settings.name)
            for member in members:
                self._check_allowed(member)
                _choose_split(member, settings.split or (member.config.training_split if for_search else None))
        averages = (group and group.aggregate_metric_list) or []
        wanted = settings.metric and settings.metric.partition(",")[0]
        average = next((each for each in averages if wanted in (None, each.metric)), None)
        metric = settings.metric or (average and ",".join([average.metric, *(average.filter_list or [])[:1]]))
        documents = []
        for member in members:
            subject = Subject(member, settings, metric, self._encoder)
            metric = metric or subject.metric
            documents += [Document(subject, number, row, self._seed) for number, row in enumerate(member.eval_docs)]
        if not documents:
            raise InputError(f"the task '{settings.name}' has no documents")
        by_size = average.weight_by_size if average else True
        return Task(settings, shuffled(documents, self._seed)[: settings.limit], [], by_size)

    def _find(self, name: str, path: Path | None) -> Any:
        if path is not None:
            if not path.is_dir():
                raise InputError(f"task_path: there is no folder {path}")
            # Indexing lm-eval's own tasks takes seconds, so it waits until one of them may be meant.
            own = self._manager(path, False)
            if name in own.all_subtasks or name in own.all_tags:
                return own
        manager = self._manager(path, True)
        if name not in manager.all_tasks:
            for file in sorted(path.rglob("*.yaml")) if path else []:  # lm-eval passes over a broken file in silence
                with blaming(f"unknown task '{name}', and the task file {file} cannot be read", Exception):
                    load_yaml(file, resolve_func=False)
            raise InputError(f"unknown task '{name}'.{suggestion(name, manager.all_tasks)}")
        return manager

    def _check_allowed(self, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self._allow_code:
            raise InputError(
                f"{task.task_name} executes code that the model writes; pass --allow-code-execution to run it"
            )

    def _without_holdout(self, task: Task) -> Task:
        task.documents = [document for document in task.documents if self._held_out.isdisjoint(document.ties)]
        if not task.documents:
            raise InputError(f"every document of '{task.name}' is held out, so there is nothing to search on")
        by_subject: dict[Subject, list[Document]] = {}
        for document in sorted(task.documents + task.holdout, key=lambda document: document.number):
            by_subject.setdefault(document.subject, []).append(document)
        for subject, documents in by_subject.items():
            self._draw_examples(subject, documents)
        for document in task.documents[:1] + task.holdout[:1]:
            document.requests()  # a fault in a template shows now
        return task

    def _draw_examples(self, subject: Subject, documents: list[Document]) -> None:
        """From one stream and in lm-eval's order, as it would draw them."""
        task, config = subject.task, subject.task.config
        count = config.num_fewshot if subject.settings.num_fewshot is None else subject.settings.num_fewshot
        if not count:
            return
        task.set_fewshot_seed(_FEWSHOT_SEED)
        pool = [row for row in task.sampler.fewshot_docs() if self._held_out.isdisjoint(subject.ties(row))]
        task.sampler.replace_df(pool).fewshot_indices = None
        source = task.fewshot_cfg.split or config.training_split or config.validation_split or config.test_split
        is_own_pool = source == (config.test_split or config.validation_split) and task.fewshot_cfg.samples is None
        with blaming(f"{subject.name} has too few documents for {count} examples", ValueError, AssertionError):
            for document in documents:
                document.examples = task.sampler.sample(n=count, eval_doc=document.row if is_own_pool else None)


def _choose_split(task: Any, split: str | None) -> None:
    if split is not None:
        if split not in task.dataset:
            raise InputError(f"{task.task_name} has no split '{split}'.{suggestion(split, task.dataset)}")
        task.set_config("test_split", split)
