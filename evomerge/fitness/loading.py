"""Loads the tasks that a recipe names, and splits their documents so that no search sees the holdout."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from evomerge.errors import ErrorCollector, InputError, error_context, suggestion
from evomerge.fitness.document import Document
from evomerge.fitness.files.file_task import FileTask
from evomerge.fitness.files.rows import Row
from evomerge.fitness.lm_eval_task import ALLOW_CODE_VARIABLE, LmEvalTask, code_execution, hash_row
from evomerge.fitness.reward import Reward
from evomerge.fitness.settings import FitnessSettings, TaskList, TaskSettings
from evomerge.fitness.splitting import assign_families, random_sample, shuffle, whole_families
from evomerge.fitness.task import Task
from evomerge.fitness.tokenization import RequestTokenizer

_FEWSHOT_SEED = 1234  # lm-eval's default, so that the prompts match its own
_MIN_TRAINING_DOCUMENTS = 50  # a smaller training split is taken to be a pool of few-shot examples
_NEEDS_PERMISSION = "executes code that the model writes; pass --allow-code-execution to run it"


class TaskLoader:
    """Loads the tasks of one recipe, and remembers what is held out in any of them."""

    def __init__(self, request_tokenizer: RequestTokenizer, seed: int, allow_code: bool, minutes: float | None) -> None:
        """Limits each call of a reward to the search's `minutes`, or to one minute if that is longer."""
        self._reward_seconds = max(60, 60 * (minutes or math.inf))
        self.request_tokenizer, self._seed, self._allow_code = request_tokenizer, seed, allow_code
        self._held_out: set[int] = set()
        self._manager = cache(lambda path, defaults: TaskManager(include_path=path, include_defaults=defaults))

    def load(self, fitness: FitnessSettings, rows: Sequence[Row] | None = None) -> list[Task]:
        """Returns the recipe's tasks, each split into search documents and holdout. It reports all faults at once.

        `rows` take the place of a file's.
        """
        faults, tasks = ErrorCollector(), {}
        for index, settings in enumerate(fitness.with_defaults()):
            with faults.at("fitness", "tasks", index):
                tasks[index] = self._load(settings, fitness.task_path, rows=rows)
        for index, task in tasks.items() if isinstance(fitness.holdout, list) else ():
            with faults.at("fitness", "holdout", index):
                settings = task.settings.held_out_as(fitness.holdout[index], task.metric)  # type: ignore[index]
                task.holdout = self._load(settings, fitness.task_path, for_search=False).documents
        self._order(list(tasks.values()))
        for task in tasks.values():
            if not isinstance(fitness.holdout, list) and fitness.holdout:
                count = max(1, round(fitness.holdout * len(task.documents)))
                count = whole_families(task.documents, count)
                task.holdout, task.documents = task.documents[:count], task.documents[count:]
        families = {document.family for task in tasks.values() for document in task.holdout}
        for task in tasks.values():
            self._mark_held_out([each for each in task.documents + task.holdout if each.family in families])
        for index, task in tasks.items():
            with faults.at("fitness", "tasks", index):
                self._without_holdout(task)
        faults.raise_any()
        return list(tasks.values())

    def load_for_stage(self, fitness: TaskList, task_path: Path | None, stage: int) -> list[Task]:
        """Returns a stage's own tasks. Call `load` first, because the recipe's holdout is excluded from these too."""
        faults, tasks = ErrorCollector(), []
        for index, settings in enumerate(fitness.with_defaults()):
            with faults.at("stages", stage, "fitness", "tasks", index):
                self._order([task := self._load(settings, fitness.task_path or task_path)])
                tasks.append(self._without_holdout(task))
        faults.raise_any()
        return tasks

    def _order(self, tasks: Sequence[Task]) -> None:
        """Assigns families across tasks and shuffles, so that tasks sharing prompts hold out the same ones."""
        assign_families([document for task in tasks for document in task.documents + task.holdout])
        for task in tasks:
            shuffle(task.documents, self._seed)
            shuffle(task.holdout, self._seed)

    def _mark_held_out(self, documents: Sequence[Document]) -> None:
        self._held_out.update(key for document in documents for key in document.dedup_keys)

    def _load(
        self, settings: TaskSettings, path: Path | None, for_search: bool = True, rows: Sequence[Row] | None = None
    ) -> Task:
        if settings.uses_chat and not self.request_tokenizer.tokenizer.chat_template:
            raise InputError(
                f"'{settings.name}' needs a chat template; let `output.like` name a model that has one. "
                "In a mergekit-evolve config, set `apply_chat_template: false`"
            )
        if settings.data is not None:
            members, group = [FileTask(settings, self._seed, rows)], None
        else:
            manager = self._find(settings.name, path)
            with (
                error_context(f"the task '{settings.name}' cannot be loaded", Exception),
                code_execution(self._allow_code),
            ):
                try:
                    loaded = manager.load(settings.name)
                except ValueError as error:
                    raise (
                        InputError(f"it {_NEEDS_PERMISSION}") if ALLOW_CODE_VARIABLE in str(error) else error
                    ) from None
            members, group = list(loaded["tasks"].values()), loaded["groups"].get(settings.name)
            for member in members:
                self._check_allowed(member)
                _choose_split(member, settings.split or (_training_split(member) if for_search else None))
        averages = (group and group.aggregate_metric_list) or []
        wanted = settings.metric and settings.metric.partition(",")[0]
        average = next((each for each in averages if wanted in (None, each.metric)), None)
        metric = settings.metric or (average and ",".join([average.metric, *(average.filter_list or [])[:1]]))
        lm_tasks, reward = [], settings.reward and Reward(*settings.reward, self._reward_seconds)
        for member in members:
            lm_tasks.append(LmEvalTask(member, settings, metric, self.request_tokenizer, reward))
            metric = metric or lm_tasks[0].metric
        every = ((lm_task, *numbered) for lm_task in lm_tasks for numbered in enumerate(lm_task.task.eval_docs))
        limit = settings.limit if settings.data is None else None  # a file's rows have been sampled already
        documents = [
            Document(*each, self._seed) for each in random_sample(every, limit, self._seed, lambda e: hash_row(e[2]))
        ]
        if not documents:
            raise InputError(f"the task '{settings.name}' has no documents")
        by_size = average.weight_by_size if average else True
        return Task(settings, documents, [], by_size)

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
            for file in sorted(path.rglob("*.yaml")) if path else []:  # lm-eval silently skips a broken file
                with error_context(f"unknown task '{name}', and the task file {file} cannot be read", Exception):
                    load_yaml(file, resolve_func=False)
            raise InputError(f"unknown task '{name}'.{suggestion(name, manager.all_tasks)}")
        return manager

    def _check_allowed(self, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self._allow_code:
            raise InputError(f"{task.task_name} {_NEEDS_PERMISSION}")

    def _without_holdout(self, task: Task) -> Task:
        """Drops the search documents that duplicate held-out ones, draws few-shot examples and checks lengths."""
        hidden = {each.family for each in task.documents if not self._held_out.isdisjoint(each.dedup_keys)}
        searched = [document for document in task.documents if document.family not in hidden]
        task.left_out, task.documents = len(task.documents) - len(searched), searched
        if not searched:
            raise InputError(
                f"every document of '{task.name}' is held out, or shares its prompt or its group with one that is, "
                "so there is nothing to search on"
            )
        by_lm_task: dict[LmEvalTask, list[Document]] = {}
        for document in sorted(task.documents + task.holdout, key=lambda document: document.number):
            by_lm_task.setdefault(document.lm_task, []).append(document)
        for lm_task, documents in by_lm_task.items():
            self._draw_examples(lm_task, documents, searched[0].lm_task)
        check_lengths(task, self.request_tokenizer)
        for document in task.documents[:1] + task.holdout[:1]:
            document.requests()  # so that a faulty template fails now, and not during the search
        return task

    def _draw_examples(self, lm_task: LmEvalTask, documents: list[Document], searched: LmEvalTask) -> None:
        """Draws each document's few-shot examples as lm-eval would: from one random stream, in its order."""
        task, config = lm_task.task, lm_task.task.config
        count = config.num_fewshot if lm_task.settings.num_fewshot is None else lm_task.settings.num_fewshot
        if not count or lm_task.settings.messages or lm_task.settings.text:
            return
        # Every row of a holdout file is held out, so its few-shot examples come from the search file.
        pool = self._examples(lm_task) or self._examples(searched)
        sampler = copy.copy(task.sampler).set_rnd(_FEWSHOT_SEED).replace_df(pool)
        sampler.fewshot_indices = None
        source = task.fewshot_cfg.split or config.training_split or config.validation_split or config.test_split
        is_own_pool = source == (config.test_split or config.validation_split) and task.fewshot_cfg.samples is None
        with error_context(f"{lm_task.name} has too few documents for {count} examples", ValueError, AssertionError):
            for document in documents:
                document.examples = sampler.sample(n=count, eval_doc=document.row if is_own_pool else None)

    def _examples(self, lm_task: LmEvalTask) -> list[Any]:
        def keys(row: Any) -> Sequence[int]:
            with suppress(Exception):  # examples may have fields and templates of their own
                return lm_task.dedup_keys(row)
            return [hash_row(row)]

        return [row for row in lm_task.task.sampler.fewshot_docs() if self._held_out.isdisjoint(keys(row))]


def check_lengths(task: Task, request_tokenizer: RequestTokenizer) -> None:
    """Raises if prompts from a user's own data do not fit the model's context, after any `truncate` of the recipe."""
    documents = task.documents + task.holdout if task.settings.data else []
    if unfit := [document for document in documents if not document.fits(request_tokenizer)]:
        advice = "" if task.settings.truncate else ", or say which part to cut with `truncate: left` or `middle`"
        raise InputError(
            f"{len(unfit)} of the {len(documents)} prompts of '{task.name}' do not fit in "
            f"{request_tokenizer.max_length} tokens "
            f"with their answers, such as {min(unfit, key=lambda each: each.number).place}. "
            f"Shorten them or the answers (`max_gen_toks`){advice}"
        )


def _training_split(task: Any) -> str | None:
    split = task.config.training_split
    if split in task.dataset and len(task.dataset[split]) < min(_MIN_TRAINING_DOCUMENTS, len(task.eval_docs)):
        return None
    return split


def _choose_split(task: Any, split: str | None) -> None:
    if split is not None:
        if split not in task.dataset:
            raise InputError(f"{task.task_name} has no split '{split}'.{suggestion(split, task.dataset)}")
        task.set_config("test_split", split)
