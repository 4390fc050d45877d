"""A document of a task, rendered and tokenised once, when it is first needed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import xxhash
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.requests import Generate, Likelihood
from evomerge.engine.vision import as_files
from evomerge.errors import blaming
from evomerge.fitness.encoding import Encoder, TooLong, Truncation
from evomerge.fitness.subject import Responses, Subject

Requests = list[list[Likelihood] | list[Generate]]  # for each instance: its windows, or one request per repeat


class Document:
    """One row of a task. Documents that share a dedup key are of one family, which no split divides."""

    def __init__(self, subject: Subject, number: int, row: Any, seed: int) -> None:
        self.subject, self.number, self.row, self._seed = subject, number, row, seed
        with self._blaming():
            self.dedup_keys = subject.dedup_keys(row)
        self.family = self.dedup_keys[0]
        self.examples: Sequence[Any] = ()
        self._requests: dict[Encoder, Requests] = {}
        self._truncated_by: tuple[Encoder, ...] = ()

    @property
    def place(self) -> str:
        """Says where the user finds the document."""
        if self.subject.is_own:
            return f"{self.subject.task.rows[self.row['row']].place} of {self.subject.origin}"
        return f"document {self.number + 1} of {self.subject.name}"

    @cached_property
    def instances(self) -> list[Any]:
        with self._blaming():
            return self.subject.render(self.row, self.number, self.examples)

    @property
    def is_truncated(self) -> bool:
        """Whether the result's tokenizer and context length cut the prompt."""
        encoder = self.subject.encoder
        if encoder in self._requests or not self._surely_fits(encoder):
            self.requests()
        return encoder in self._truncated_by

    def fits(self, encoder: Encoder) -> bool:
        """Returns whether the prompt and its answer fit the context, after any cut that the recipe asks for."""
        if self._surely_fits(encoder):
            return True
        with blaming(self.place, TypeError, ValueError):
            try:
                for instance in self.instances:
                    self._encode(instance, encoder, self.subject.settings.truncate)
            except TooLong:
                return False
        return True

    def _surely_fits(self, encoder: Encoder) -> bool:
        with self._blaming():
            return self.subject.surely_fits(self.row, self.examples, encoder)

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(f"{self.place} cannot be rendered", Exception)

    @property
    def prompt(self) -> str:
        """The text before the answer; for a perplexity, the text itself."""
        return str(self.instances[0].args[0])

    def requests(self, encoder: Encoder | None = None) -> Requests:
        """In the result's chat template, or in that of another encoder."""
        encoder, instances = encoder or self.subject.encoder, self.instances
        if encoder not in self._requests:
            with blaming(self.place, TypeError, ValueError):
                try:
                    self._requests[encoder] = [self._encode(instance, encoder, None) for instance in instances]
                except TooLong:
                    # lm-eval's rule. A user's own file has been refused by now, unless the recipe states a rule.
                    truncate = self.subject.settings.truncate or "left"
                    self._requests[encoder] = [self._encode(instance, encoder, truncate) for instance in instances]
                    self._truncated_by += (encoder,)
        return self._requests[encoder]

    def respond(self, answers: Callable[[Any], Any], encoder: Encoder | None = None) -> Responses:
        """What lm-eval expects for each instance, given the engine's answer to each request."""
        responses = []
        for instance, requests in zip(self.instances, self.requests(encoder), strict=True):
            if instance.request_type == "generate_until":
                written = (request for request in requests if isinstance(request, Generate))
                responses.append([postprocess_generated_text(answers(r), list(r.stops), r.think_end) for r in written])
            elif instance.request_type == "loglikelihood":
                responses.append([answers(requests[0])] * instance.repeats)
            else:
                responses.append([sum(answers(request)[0] for request in requests)] * instance.repeats)
        return responses

    def _encode(self, instance: Any, encoder: Encoder, truncate: Truncation) -> list[Likelihood] | list[Generate]:
        if instance.request_type == "loglikelihood":
            context, continuation = instance.args
            return [encoder.likelihood(context, continuation, truncate, as_lm_eval=not self.subject.is_own)]
        if instance.request_type == "loglikelihood_rolling":
            return encoder.rolling(*instance.args)
        (context, own, *further), settings = instance.args, self.subject.settings
        request = encoder.generate(context, own, settings.generation, truncate)._replace(think_end=settings.think_end)
        if further:
            request = request._replace(prompt=(), scene=(context, settings.uses_chat, as_files(further[0]["visual"])))
        names = (f"{self._seed} {self.dedup_keys[0]} {instance.idx} {repeat}" for repeat in range(instance.repeats))
        return [request._replace(seed=xxhash.xxh32_intdigest(name.encode())) for name in names]
