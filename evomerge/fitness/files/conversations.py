"""Reads the conversations in a user's file, in OpenAI's or ShareGPT's format."""

from collections.abc import Iterator
from typing import Any

from evomerge.errors import InputError
from evomerge.fitness.files.templates import as_text
from evomerge.fitness.splitting import text_keys

Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def as_messages(turns: list[Any]) -> list[Message]:
    """Returns the turns with the keys and roles that chat templates know."""
    messages: list[Message] = []
    for turn in turns:
        if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
            raise InputError("each message must be an object with a role and a content, or with a from and a value")
        message = {str(_SHAREGPT_KEYS.get(key, key)): value for key, value in turn.items() if value is not None}
        if (role := _ROLES.get(str(message.get("role")).strip().casefold())) is None:
            raise InputError(f"a message has the role '{message.get('role')}', and not one of {', '.join(_ROLES)}")
        messages.append(message | {"role": role})
    return messages


def message_text(message: Message) -> str:
    """Returns the text of a message, with its tool calls."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    return "".join(map(as_text, [*texts, message.get("tool_calls")]))


def prefix_keys(messages: list[Message]) -> Iterator[int]:
    """Yields dedup keys for each prompt in a conversation, so that a log with a row per turn stays in one split."""
    earlier, texts = "", []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        texts.append(message_text(message))
        if message["role"] != "assistant" and (following is None or following["role"] == "assistant"):
            keys = text_keys(" ".join(texts), earlier)
            earlier, texts = str(keys[0]), []
            yield from keys
