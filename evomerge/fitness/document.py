"""Defines a task's document, which is rendered and tokenised once, when it is first needed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import xxhash
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.hf.vlm_runner import encode_pngs
from evomerge.engine.requests import Completion, GenerateRequest, LoglikelihoodRequest
from evomerge.errors import error_context
from evomerge.fitness.lm_eval_task import LmEvalTask, Responses
from evomerge.fitness.tokenization import ContextOverflow, RequestTokenizer, Truncation

# For each lm-eval instance: its log-likelihood windows, or one generation request per repeat.
Requests = list[list[LoglikelihoodRequest] | list[GenerateRequest]]


class Document:
    """Holds one row of a task, with its few-shot examples, lm-eval instances and tokenised requests.

    Documents that share a dedup key form one family, which is never divided between search split and holdout.
    """

    def __init__(self, lm_task: LmEvalTask, number: int, row: Any, seed: int) -> None:
        self.lm_task, self.number, self.row, self._seed = lm_task, number, row, seed
        with self._render_error_context():
            self.dedup_keys = lm_task.dedup_keys(row)
        self.family = self.dedup_keys[0]
        self.examples: Sequence[Any] = ()
        self.teachers_answer: Completion | None = None  # in a task of prompts alone, once the teacher has been asked
        self._requests: dict[RequestTokenizer, Requests] = {}
        self._truncated_by: tuple[RequestTokenizer, ...] = ()

    @property
    def place(self) -> str:
        """Returns where the user finds the document, such as a line of a file, for use in messages."""
        if self.lm_task.is_from_file:
            return f"{self.lm_task.task.rows[self.row['row']].place} of {self.lm_task.origin}"
        return f"document {self.number + 1} of {self.lm_task.name}"

    @cached_property
    def instances(self) -> list[Any]:
        """Returns the document's lm-eval `Instance` objects, rendered with its few-shot examples."""
        with self._render_error_context():
            return self.lm_task.render(self.row, self.number, self.examples)

    @property
    def is_truncated(self) -> bool:
        """Returns whether the prompt is truncated under the merged model's tokenizer and context length."""
        request_tokenizer = self.lm_task.request_tokenizer
        if request_tokenizer in self._requests or not self._surely_fits(request_tokenizer):
            self.requests()
        return request_tokenizer in self._truncated_by

    def fits(self, request_tokenizer: RequestTokenizer) -> bool:
        """Returns whether the prompt and its answer fit the context, after any truncation that the recipe asks for."""
        if self._surely_fits(request_tokenizer):
            return True
        with error_context(self.place, TypeError, ValueError):
            try:
                for instance in self.instances:
                    self._encode(instance, request_tokenizer, self.lm_task.settings.truncate)
            except ContextOverflow:
                return False
        return True

    def _surely_fits(self, request_tokenizer: RequestTokenizer) -> bool:
        with self._render_error_context():
            return self.lm_task.surely_fits(self.row, self.examples, request_tokenizer)

    def _render_error_context(self) -> AbstractContextManager[None]:
        return error_context(f"{self.place} cannot be rendered", Exception)

    @property
    def prompt(self) -> str:
        """Returns the text before the answer or, for a perplexity task, the scored text itself."""
        return str(self.instances[0].args[0])

    def requests(self, request_tokenizer: RequestTokenizer | None = None) -> Requests:
        """Returns each instance's engine requests, built once for each request tokenizer.

        The default is the merged model's request tokenizer, and so its chat template.
        """
        request_tokenizer, instances = request_tokenizer or self.lm_task.request_tokenizer, self.instances
        if request_tokenizer not in self._requests:
            with error_context(self.place, TypeError, ValueError):
                try:
                    self._requests[request_tokenizer] = [
                        self._encode(instance, request_tokenizer, None) for instance in instances
                    ]
                except ContextOverflow:
                    # lm-eval truncates on the left. A user's own file only gets here if the recipe sets `truncate`.
                    truncate: Truncation = self.lm_task.settings.truncate or "left"
                    self._requests[request_tokenizer] = [
                        self._encode(instance, request_tokenizer, truncate) for instance in instances
                    ]
                    self._truncated_by += (request_tokenizer,)
        return self._requests[request_tokenizer]

    def respond(self, answers: Callable[[Any], Any], request_tokenizer: RequestTokenizer | None = None) -> Responses:
        """Returns each instance's responses as lm-eval expects them; `answers` gives the response to a request."""
        responses = []
        for instance, requests in zip(self.instances, self.requests(request_tokenizer), strict=True):
            if instance.request_type == "generate_until":
                generations = (request for request in requests if isinstance(request, GenerateRequest))
                responses.append(
                    [postprocess_generated_text(answers(r).text, list(r.stops), r.think_end) for r in generations]
                )
            elif instance.request_type == "loglikelihood":
                responses.append([answers(requests[0])[:2]] * instance.repeats)
            else:
                responses.append([sum(answers(request).value for request in requests)] * instance.repeats)
        return responses

    def _encode(
        self, instance: Any, request_tokenizer: RequestTokenizer, truncate: Truncation
    ) -> list[LoglikelihoodRequest] | list[GenerateRequest]:
        if instance.request_type == "loglikelihood":
            context, continuation = instance.args
            return [
                request_tokenizer.likelihood(context, continuation, truncate, as_lm_eval=not self.lm_task.is_from_file)
            ]
        if instance.request_type == "loglikelihood_rolling":
            return request_tokenizer.rolling(*instance.args)
        (context, gen_kwargs, *extra_args), settings = instance.args, self.lm_task.settings
        request = request_tokenizer.generate(context, gen_kwargs, settings.generation, truncate)._replace(
            think_end=settings.think_end
        )
        if extra_args:
            request = request._replace(
                prompt=(), multimodal=(context, settings.uses_chat, encode_pngs(extra_args[0]["visual"]))
            )
        names = (f"{self._seed} {self.dedup_keys[0]} {instance.idx} {repeat}" for repeat in range(instance.repeats))
        return [request._replace(seed=xxhash.xxh32_intdigest(name.encode())) for name in names]
