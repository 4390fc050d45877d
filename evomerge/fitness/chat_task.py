"""Makes the task that keeps a merge able to chat: the chat model writes prompts, and is their teacher.

Sampling after an opened, empty user turn is the method of Magpie (Xu et al., 2024).
"""

from typing import NamedTuple

from lm_eval.models.utils import postprocess_generated_text

from evomerge.checkpoint.alignment import is_chat_model
from evomerge.errors import InputError
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.files.rows import Row
from evomerge.fitness.loading import TaskLoader
from evomerge.fitness.settings import OWN_PROMPTS, FitnessSettings, TaskSettings
from evomerge.fitness.task import Task
from evomerge.merge.sources import Sources

PROMPTS, _FEWEST_PROMPTS, _ROUNDS = 160, 20, 3
_PROMPT_TOKENS, _ANSWER_TOKENS = 48, 32
MAX_LENGTH = 160  # for the memory plan: a prompt and its answer, with room for the template
SAMPLING = (("do_sample", True), ("min_p", 0.0), ("temperature", 1.0), ("top_k", 50), ("top_p", 1.0))
_MARK = "\ue000"  # no template or tokenizer gives this character a meaning


def find_chat_model(sources: Sources) -> str | None:
    """Returns the source whose chat the result should keep, or None if the result cannot chat.

    A base that chats comes first, because its fine-tunes inherit its template whatever they were trained on.
    """
    if sources.template.aux_files.chat_template is None:
        return None
    names = (sources.output.chat_source, sources.base, sources.output.tokenizer, sources.like, *sources.originals)
    return next((name for name in names if name in sources.originals and is_chat_model(sources.originals[name])), None)


class ChatTask(NamedTuple):
    """Describes the task before its prompts are written, which needs the weights."""

    name: str
    teacher: str
    weight: float
    holdout: float
    loader: TaskLoader

    def load(self, evaluator: Evaluator, teacher: Baseline, seed: int) -> Task:
        """Has the chat model write the prompts, and returns the task."""
        request_tokenizer = teacher.tokenizer or self.loader.request_tokenizer
        turn = request_tokenizer.chat([{"role": "user", "content": _MARK}], {})
        opening, _, closing = turn.partition(_MARK)
        room = (request_tokenizer.max_length - len(request_tokenizer.tokenizer.encode(turn))) // 3
        settings = {"max_gen_toks": min(_PROMPT_TOKENS, room), "until": closing.split()[:1], **dict(SAMPLING)}
        request = request_tokenizer.generate(opening.removesuffix(" "), settings, {}, None)
        finished, unfinished = dict[str, None](), dict[str, None]()
        for round_ in range(_ROUNDS):
            first = (seed * _ROUNDS + round_) * PROMPTS
            count = min(PROMPTS, 2 * (PROMPTS - len(finished)))
            for each in evaluator.generate(teacher.model, [request._replace(seed=first + n) for n in range(count)]):
                if each and (text := postprocess_generated_text(each.text, list(request.stops), None).strip()):
                    (unfinished if each.cut_off else finished)[text] = None
            if len(finished) >= PROMPTS * 3 // 4:
                break
        prompts = list(finished if len(finished) >= PROMPTS // 4 else finished | unfinished)[:PROMPTS]
        if len(prompts) < _FEWEST_PROMPTS:
            raise InputError(
                f"'{self.teacher}' could write only {len(prompts)} prompts with which to keep its chat. Add a task of "
                f"your own with `chat: true` and `teacher: {self.teacher}`, or set `keep_chat: false`"
            )
        task = TaskSettings.model_construct(
            name=self.name, data=OWN_PROMPTS, prompt="{{prompt}}", chat=True, teacher=self.teacher, weight=self.weight,
            generation={"max_gen_toks": min(_ANSWER_TOKENS, room)}, truncate="middle",
        )  # fmt: skip
        rows = [Row(f"prompt {number}", {"prompt": text}) for number, text in enumerate(prompts, 1)]
        return self.loader.load(FitnessSettings.model_construct(tasks=[task], holdout=self.holdout), rows)[0]
