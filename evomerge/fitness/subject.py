"""One lm-eval task and one of its metrics: it renders documents, and grades the answers to them."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import xxhash
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.requests import Generate, Likelihood
from evomerge.errors import InputError, blaming, suggestion
from evomerge.fitness.encoding import Encoder

UNMARKED = "unmarked"  # the value of a document to which the metric does not apply


class Subject:
    def __init__(self, task: Any, metric: str | None, encoder: Encoder) -> None:
        self.task, self.encoder = task, encoder
        self.name: str = task.task_name
        self.output_type: str = task.OUTPUT_TYPE
        aggregations, filters = task.aggregation(), {each.name: each for each in task._filters}
        self.metric, _, filter_name = (part.strip() for part in (metric or next(iter(aggregations))).partition(","))
        if self.metric not in aggregations:
            raise InputError(f"{self.name} has no metric '{self.metric}'.{suggestion(self.metric, aggregations)}")
        if filter_name and filter_name not in filters:
            raise InputError(f"{self.name} has no filter '{filter_name}'.{suggestion(filter_name, filters)}")
        self.higher_is_better = task.higher_is_better().get(self.metric)
        if self.higher_is_better is None:
            raise InputError(
                f"{self.name} does not say whether {self.metric} is better high or low: set higher_is_better"
            )
        self.aggregate: Callable[[list[Any]], float] = aggregations[self.metric]
        self._filter = filters[filter_name or next(iter(filters))]
        # Grading calls these for every answer, and each call would compile a template anew.
        for method in ("doc_to_text", "doc_to_target", "doc_to_choice"):
            setattr(task, method, _remembering(getattr(task, method)))

    def grade(self, documents: Sequence["Document"], responses: Sequence[list[list[Any]]]) -> list[Any]:
        """`responses` holds, for each instance of each document, one response per repeat."""
        graded = [[copy.copy(instance) for instance in document.instances] for document in documents]
        for instances, answers in zip(graded, responses, strict=True):
            for instance, repeats in zip(instances, answers, strict=True):
                instance.resps, instance.filtered_resps = repeats, {}
        with blaming(f"grading {self.name} failed", Exception):
            self._filter.apply([instance for instances in graded for instance in instances])
            return [
                self.task.process_results(document.row, [i.filtered_resps[self._filter.name] for i in instances]).get(
                    self.metric, UNMARKED
                )
                for document, instances in zip(documents, graded, strict=True)
            ]


class Document:
    """Rendered and tokenised once, when it is first needed."""

    def __init__(self, subject: Subject, number: int, row: Any, fingerprint: int, seed: int) -> None:
        self.subject, self.number, self.row, self.fingerprint, self._seed = subject, number, row, fingerprint, seed

    @cached_property
    def instances(self) -> list[Any]:
        task, row = self.subject.task, self.row
        with blaming(f"document {self.number} of {self.subject.name} cannot be rendered", Exception):
            context = task.fewshot_context(row, num_fewshot=task.config.num_fewshot, gen_prefix=task.doc_to_prefix(row))
            made = task.construct_requests(
                doc=row, ctx=context, metadata=(task.task_name, self.number, task.config.repeats)
            )
        return made if isinstance(made, list) else [made]

    @cached_property
    def requests(self) -> list[list[Likelihood] | list[Generate]]:
        """For each instance: its windows, or one request for each repeat."""
        instances = self.instances
        with blaming(f"document {self.number} of {self.subject.name}", TypeError):
            return [self._encode(instance) for instance in instances]

    def respond(self, answers: Callable[[Any], Any]) -> list[list[Any]]:
        """What lm-eval expects for each instance, given the engine's answer to each request."""
        responses = []
        for instance, requests in zip(self.instances, self.requests, strict=True):
            if instance.request_type == "generate_until":
                stops = list(requests[0].stops)  # type: ignore[union-attr]
                responses.append([postprocess_generated_text(answers(request), stops, None) for request in requests])
            elif instance.request_type == "loglikelihood":
                responses.append([answers(requests[0])] * instance.repeats)
            else:
                responses.append([sum(answers(request)[0] for request in requests)] * instance.repeats)
        return responses

    def _encode(self, instance: Any) -> list[Likelihood] | list[Generate]:
        encoder = self.subject.encoder
        if instance.request_type == "loglikelihood":
            return [encoder.likelihood(*instance.args)]
        if instance.request_type == "loglikelihood_rolling":
            return encoder.rolling(*instance.args)
        names = (f"{self._seed} {self.fingerprint} {instance.idx} {repeat}" for repeat in range(instance.repeats))
        context, settings = instance.args
        return [encoder.generate(context, settings, xxhash.xxh32_intdigest(name.encode())) for name in names]


def _remembering(render: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[int, tuple[Any, Any]] = {}

    def remembered(row: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return render(row, *args, **kwargs)
        if id(row) not in known:
            known[id(row)] = row, render(row)  # holding the row keeps its id from being reused
        return copy.copy(known[id(row)][1])

    return remembered
