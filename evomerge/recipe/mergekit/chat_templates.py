"""Provides the chat templates that a mergekit config may name."""

from collections import Counter
from collections.abc import Iterable

from evomerge.checkpoint.source import Source
from evomerge.errors import InputError


def _build_template(first: str, opening: str, content: str, closing: str) -> str:
    """Returns a Jinja chat template that starts with `first`. ROLE in `opening` stands for the role of a turn."""

    def opened(role: str) -> str:
        return opening.replace("ROLE", role)

    turn = opened("{{ turn.role }}") + content + closing
    reply = opened("assistant")
    return (
        f"{first}{{% for turn in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )


_ALPACA = (
    "{% for turn in messages if turn.role == 'system' %}"
    "{% if loop.last %}{{ turn.content | trim }}{% endif %}{% endfor %}"
    "{{ '\\n\\n' }}{% set titles = {'user': 'Instruction', 'user_context': 'Input', 'assistant': 'Response'} %}"
    "{% for turn in messages %}{% if turn.role in titles %}### {{ titles[turn.role] }}:\n{{ turn.content | trim }}"
    "{{ '' if loop.last else '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)
_NAMED = {
    "alpaca": _ALPACA,
    "chatml": _build_template("", "<|im_start|>ROLE\n", "{{ turn.content }}", "<|im_end|>\n"),
    "llama3": _build_template(
        "{{ bos_token }}", "<|start_header_id|>ROLE<|end_header_id|>\n\n", "{{ turn.content | trim }}", "<|eot_id|>"
    ),
}


def chat_template(given: str | None, sources: Iterable[Source]) -> str | None:
    """Returns the template for mergekit's `chat_template`: a name, Jinja text, or auto for the sources' commonest."""
    if given == "auto":
        counts = Counter(template.strip() for source in sources if (template := source.aux_files.chat_template))
        return counts.most_common(1)[0][0] if counts else None
    if given and "{" not in given and given not in _NAMED:
        raise InputError(
            f"chat_template: '{given}' is not supported; give auto, {', '.join(_NAMED)} or the template itself"
        )
    return _NAMED.get(given or "", given or None)
