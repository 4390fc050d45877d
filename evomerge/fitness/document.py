"""A document of a task, rendered and tokenised once, when it is first needed."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import xxhash
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.requests import Generate, Likelihood
from evomerge.engine.vision import as_files
from evomerge.errors import blaming
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.subject import Responses, Subject

Requests = list[list[Likelihood] | list[Generate]]  # for each instance: its windows, or one request per repeat


class Document:
    def __init__(self, subject: Subject, number: int, row: Any, seed: int) -> None:
        self.subject, self.number, self.row, self._seed = subject, number, row, seed
        self.ties = subject.ties(row)
        self.family = self.ties[0]
        self.examples: Sequence[Any] = ()
        self._requests: dict[Encoder, Requests] = {}

    @cached_property
    def instances(self) -> list[Any]:
        with blaming(f"document {self.number + 1} of {self.subject.name} cannot be rendered", Exception):
            return self.subject.render(self.row, self.number, self.examples)

    @property
    def prompt(self) -> str:
        """The text before the answer; for a perplexity, the text itself."""
        return str(self.instances[0].args[0])

    def requests(self, encoder: Encoder | None = None) -> Requests:
        """In the result's chat template, or in that of another encoder."""
        encoder, instances = encoder or self.subject.encoder, self.instances
        if encoder not in self._requests:
            with blaming(f"document {self.number + 1} of {self.subject.name}", TypeError, ValueError):
                self._requests[encoder] = [self._encode(instance, encoder) for instance in instances]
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

    def _encode(self, instance: Any, encoder: Encoder) -> list[Likelihood] | list[Generate]:
        if instance.request_type == "loglikelihood":
            return [encoder.likelihood(*instance.args)]
        if instance.request_type == "loglikelihood_rolling":
            return encoder.rolling(*instance.args)
        (context, own, *further), settings = instance.args, self.subject.settings
        request = encoder.generate(context, own, settings.generation)._replace(think_end=settings.think_end)
        if further:
            request = request._replace(prompt=(), scene=(context, settings.uses_chat, as_files(further[0]["visual"])))
        names = (f"{self._seed} {self.ties[0]} {instance.idx} {repeat}" for repeat in range(instance.repeats))
        return [request._replace(seed=xxhash.xxh32_intdigest(name.encode())) for name in names]
