"""The teaching phase: finding each task's teacher, and its answers, for the fit."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest, Tokens
from evomerge.fitness.document import Document
from evomerge.fitness.references import answer_request, chosen_index
from evomerge.fitness.results import DocumentBatch, TaskResult
from evomerge.fitness.task import Task
from evomerge.merge.lazy import LazyModel
from evomerge.optimize.phases.base import Phase
from evomerge.optimize.state import StageState, TaughtTask

log = logging.getLogger(__name__)
MAX_DOCUMENTS = 512
MAX_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 16}  # of one task
_ABLE = 0.5  # below this normalised score, a blend may well do better than any source


class Teach(Phase):
    """Sets the state's `taught` if a fit can help, and `needs_warm_start` unless every teacher does its task well."""

    def applies(self, state: StageState) -> bool:
        is_possible = state.supports_gradients and state.graph.first_with_a_path(state.inputs) is None
        return super().applies(state) and bool(self.stage.fit) and is_possible and state.budget.left > 0

    def __call__(self, state: StageState) -> StageState:
        pools = [pool for pool in state.search_documents if not pool.task.has_images]
        teachers = {pool.task: choose_teacher(state, pool.task) for pool in pools}
        if len(set(teachers.values())) < 2:
            log.info("No two tasks have different teachers, so there is nothing to fit.")
            return state
        self.callback.on_phase_begin(f"{self.stage.name}: asking the teachers")
        lessons = [
            ask(self, state, pool, teacher, state.graph.models[teacher], MAX_TOKENS[self.device])
            for pool, teacher in zip(pools, teachers.values(), strict=True)
        ]
        log.info("Teachers: %s.", ", ".join(f"{each.teacher} for {each.task.name}" for each, _ in lessons))
        if idle := [name for name in state.inputs if name not in teachers.values()]:
            log.info(
                "No task measures what %s can do, so the fit does not keep it.",
                " or ".join(f"'{name}'" for name in idle),
            )
        are_able = len(pools) == len(state.search_documents) and all(score >= _ABLE for _, score in lessons)
        taught = [each for each, _ in lessons if each.requests]
        return replace(state, taught=taught, needs_warm_start=not are_able) if len(taught) > 1 else state


def ask(
    phase: Phase, state: StageState, pool: DocumentBatch, teacher: str, model: LazyModel, most_tokens: int
) -> tuple[TaughtTask, float]:
    """Returns a task with a teacher's answers to its search documents, and their normalised score."""
    task, asked = pool.task, pool.take(slice(MAX_DOCUMENTS))
    asked = asked.take(slice(_how_many_fit([len(prompt_tokens(each)) for each in asked.documents], most_tokens)))
    if task.settings.is_prompts_only:
        phase.evaluator.ask_teacher(asked)
        requests, score = {each: task.teachers_request(each) for each in asked.documents}, 1.0
    else:
        (evaluation,) = phase.evaluator.evaluate([model], [asked])
        (result,) = evaluation.tasks
        answers = (_answer(result, index) for index in range(len(asked.documents)))
        requests = {
            each: answer for each, answer in zip(asked.documents, answers, strict=True) if answer and answer.scored
        }
        score = 1.0 if task.settings.teacher else state.objective.normalized_score(result)
    count = _how_many_fit([each.length for each in requests.values()], most_tokens)
    return TaughtTask(task, teacher, model, dict(list(requests.items())[:count])), score


def choose_teacher(state: StageState, task: Task, inputs_only: bool = False) -> str:
    """Returns the source that the task names, or else the input or base that does best on its selection documents."""
    base = None if inputs_only else state.graph.sources.base
    candidates = {**state.inputs, **({base: state.baselines[base]} if base else {})}
    scores = {
        name: np.nan_to_num(state.objective.normalized_score(each.of(task)), nan=-np.inf)
        for name, each in candidates.items()
    }
    named = task.settings.teacher if not inputs_only or task.settings.teacher in state.inputs else None
    return named or max(scores, key=lambda name: (scores[name], name == state.best_input))


def prompt_tokens(document: Document) -> Tokens:
    """Returns the tokens that the document's first request has a model read."""
    request = next((each for requests in document.requests() for each in requests), None)
    return request.prompt if isinstance(request, GenerateRequest) else request.tokens[:-1] if request else ()


def _how_many_fit(lengths: Sequence[int], most_tokens: int) -> int:
    return max(1, int(np.searchsorted(np.cumsum(lengths), most_tokens)))


def _answer(result: TaskResult, index: int) -> LoglikelihoodRequest | None:
    """Returns a prompt with what the model wrote or chose. In a task without either, it is the text that is scored."""
    document, written = result.batch.documents[index], result.written[index]
    if not result.responses[index]:
        return None
    if written:
        return answer_request(document, written, keeps_tokens=True)
    requests = document.requests()[
        chosen_index(document, result.responses[index]) if document.lm_task.output_type == "multiple_choice" else 0
    ]
    return next((each for each in requests if isinstance(each, LoglikelihoodRequest)), None)
