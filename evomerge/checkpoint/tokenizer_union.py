"""Extends a tokenizer with the tokens of other tokenizers. Its own tokens keep their ids."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from evomerge.checkpoint.aux_files import AuxFiles
from evomerge.checkpoint.source import Source
from evomerge.errors import InputError

_LITERAL_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def extend_tokenizer(
    tokenizer_source: Source, aux_files: AuxFiles, others: Sequence[Source], further: Iterable[str]
) -> AuxFiles:
    """Returns `aux_files`, which hold the tokenizer of `tokenizer_source`, with more tokens added to that tokenizer.

    It gains the tokens and BPE merges of `others`, and each of `further` as an added token.
    """
    ours = _tokenizer_json(tokenizer_source)
    added = {token["content"]: token for token in ours["added_tokens"]}
    ids = _base_vocab(ours) | {token: entry["id"] for token, entry in added.items()}
    count, next_id, vocab_grew = len(ids), max(ids.values()) + 1, False

    def include(token: str, entry: dict[str, Any] | None) -> None:
        nonlocal next_id
        if token not in ids:
            ids[token], next_id = next_id, next_id + 1
            added.update({token: entry | {"content": token, "id": ids[token]}} if entry else {})

    for other in others:
        theirs = _tokenizer_json(other)
        their_added = {token["content"]: token for token in theirs["added_tokens"]}
        their_ids = _base_vocab(theirs) | {token: entry["id"] for token, entry in their_added.items()}
        lacking = [t for t in sorted(their_ids, key=their_ids.__getitem__) if t not in ids]
        lacking = [token for token in lacking if their_ids[token] < other.config["vocab_size"]]
        for token in lacking:
            include(token, their_added.get(token))
        if any(token not in their_added for token in lacking):
            _append_merges(ours, theirs, ids, other)
            vocab_grew = True
    for token in further:
        include(token, _LITERAL_TOKEN)
    if len(ids) == count:
        return aux_files

    if vocab_grew:  # `ids` includes the added tokens, which would otherwise be numbered after the new ones
        ours["model"]["vocab"] = ids
    ours["added_tokens"] = list(added.values())
    settings = aux_files.json("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] = {
            str(entry["id"]): {key: value for key, value in entry.items() if key != "id"} for entry in added.values()
        }
    outdated = ("*.model", "vocab.*", "merges.txt", "added_tokens.json") if vocab_grew else ("added_tokens.json",)
    return aux_files.without(outdated).with_json("tokenizer.json", ours).with_json("tokenizer_config.json", settings)


def _tokenizer_json(source: Source) -> dict[str, Any]:
    backend = getattr(source.tokenizer(), "backend_tokenizer", None)
    if backend is None:
        raise InputError(f"the tokenizer of {source.location} has no tokenizer.json, so it cannot be extended")
    return dict(json.loads(backend.to_str()))


def _base_vocab(tokenizer_json: dict[str, Any]) -> dict[str, int]:
    tokens = tokenizer_json["model"]["vocab"]
    return dict(tokens) if isinstance(tokens, dict) else {token: index for index, (token, _) in enumerate(tokens)}


def _append_merges(ours: dict[str, Any], theirs: dict[str, Any], ids: dict[str, int], other: Source) -> None:
    """Appends the other tokenizer's BPE merges. They come last, so text is split as before and then joined further."""
    alphabets = {"ByteLevel" in json.dumps(each["decoder"]) for each in (ours, theirs)}
    if len(alphabets) > 1 or {each["model"]["type"] for each in (ours, theirs)} != {"BPE"}:
        raise InputError(
            f"the tokenizer of {other.location} splits text in another way, so there is no union; "
            "let `tokenizer` name one model"
        )
    known = set(map(tuple, ours["model"]["merges"]))
    ours["model"]["merges"] += [
        [left, right]
        for left, right in theirs["model"]["merges"]
        if (left, right) not in known and left in ids and right in ids and left + right in ids
    ]
