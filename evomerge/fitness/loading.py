"""From the names in a recipe to tasks, with their documents split so that no search sees the holdout."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from evomerge.errors import InputError, blaming, suggestion
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.settings import FitnessSettings, TaskList, TaskSettings
from evomerge.fitness.subject import Document, Subject
from evomerge.fitness.task import Task

_FEWSHOT_SEED = 1234  # lm-eval's, so that prompts are the ones it would use


class TaskLoader:
    def __init__(self, encoder: Encoder, seed: int, allow_code: bool) -> None:
        self._encoder, self._seed, self._allow_code = encoder, seed, allow_code
        self._held_out: set[int] = set()
        self._manager = cache(lambda path, defaults: TaskManager(include_path=path, include_defaults=defaults))

    def load(self, fitness: FitnessSettings) -> list[Task]:
        tasks = [self._load(settings, fitness.task_path) for settings in fitness.filled()]
        for index, task in enumerate(tasks):
            if isinstance(fitness.holdout, list):
                settings = task.settings.model_copy(update={"name": fitness.holdout[index], "split": None})
                if settings.metric is None:
                    settings = settings.model_copy(update={"metric": task.metric})
                task.holdout = self._load(settings, fitness.task_path).documents
            else:
                distinct = list(dict.fromkeys(document.fingerprint for document in task.documents))
                held = set(distinct[: max(fitness.holdout > 0, round(fitness.holdout * len(distinct)))])
                task.holdout = [document for document in task.documents if document.fingerprint in held]
            self._held_out.update(document.fingerprint for document in task.holdout)
        return [self._without_holdout(task) for task in tasks]

    def load_for_stage(self, fitness: TaskList, task_path: Path | None) -> list[Task]:
        """A stage's own tasks. The recipe's must be loaded first, because their holdout stays hidden here too."""
        return [self._without_holdout(self._load(each, fitness.task_path or task_path)) for each in fitness.filled()]

    def _load(self, settings: TaskSettings, path: Path | None) -> Task:
        manager = self._find(settings.name, path)
        with blaming(f"the task '{settings.name}' cannot be loaded", Exception):
            loaded = manager.load(settings.name)
        group = loaded["groups"].get(settings.name)
        averages = (group and group.aggregate_metric_list) or []
        wanted = settings.metric and settings.metric.partition(",")[0]
        average = next((each for each in averages if wanted in (None, each.metric)), None)
        metric = settings.metric or (average and ",".join([average.metric, *(average.filter_list or [])[:1]]))
        documents = []
        for task in loaded["tasks"].values():
            subject = Subject(task, metric, self._encoder)
            metric = metric or subject.metric
            documents += self._documents(subject, settings)
        if not documents:
            raise InputError(f"the task '{settings.name}' has no documents")
        # A document's place depends on its content alone, so copies stay together, in this task and in any other.
        documents.sort(key=lambda document: xxhash.xxh64_intdigest(f"{self._seed} {document.fingerprint}".encode()))
        return Task(settings, documents[: settings.limit], [], average.weight_by_size if average else True)

    def _find(self, name: str, path: Path | None) -> Any:
        if path is not None:
            if not path.is_dir():
                raise InputError(f"task_path: there is no folder {path}")
            # Indexing lm-eval's own tasks takes seconds, so it waits until one of them may be meant.
            own = self._manager(path, False)
            if name in own.all_subtasks or name in own.all_tags:
                return own
            if name not in own.all_groups:
                for file in sorted(path.rglob("*.yaml")):
                    with blaming(f"the task file {file}", Exception):
                        load_yaml(file, resolve_func=False)
        manager = self._manager(path, True)
        if name not in manager.all_tasks:
            raise InputError(f"unknown task '{name}'.{suggestion(name, manager.all_tasks)}")
        return manager

    def _documents(self, subject: Subject, settings: TaskSettings) -> list[Document]:
        task = subject.task
        if getattr(task, "UNSAFE_CODE", False) and not self._allow_code:
            raise InputError(
                f"{subject.name} executes code that the model writes; pass --allow-code-execution to run it"
            )
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"{subject.name} needs images or sound, and evomerge scores text only")
        if settings.split is not None:
            if settings.split not in task.dataset:
                raise InputError(
                    f"{subject.name} has no split '{settings.split}'.{suggestion(settings.split, task.dataset)}"
                )
            task.set_config("test_split", settings.split)
        task.set_config(
            "num_fewshot", task.config.num_fewshot or 0 if settings.num_fewshot is None else settings.num_fewshot
        )
        task.set_fewshot_seed(_FEWSHOT_SEED)
        return [
            Document(subject, number, row, fingerprint(row), self._seed) for number, row in enumerate(task.eval_docs)
        ]

    def _without_holdout(self, task: Task) -> Task:
        task.documents = [document for document in task.documents if document.fingerprint not in self._held_out]
        if not task.documents:
            raise InputError(f"every document of '{task.name}' is held out, so there is nothing to search on")
        for subject in dict.fromkeys(document.subject for document in task.documents):
            if subject.task.config.num_fewshot:
                examples = subject.task.sampler.fewshot_docs()
                subject.task.sampler.replace_df([row for row in examples if fingerprint(row) not in self._held_out])
                subject.task.sampler.fewshot_indices = None
        # Examples are drawn from one stream, so prompts that have them are rendered now, in lm-eval's order.
        for document in sorted(task.documents + task.holdout, key=lambda document: document.number):
            if document.subject.task.config.num_fewshot:
                _ = document.instances
        _ = task.documents[0].requests, [document.requests for document in task.holdout[:1]]
        return task


def fingerprint(row: Any) -> int:
    return xxhash.xxh64_intdigest(json.dumps(row, sort_keys=True, default=repr).encode())
