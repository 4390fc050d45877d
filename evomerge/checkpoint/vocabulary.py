"""Matches the rows of the sources' embeddings and heads by token."""

from functools import cached_property

import numpy as np

from evomerge.checkpoint.aux_files import TOKENIZER_FILES
from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.output import Output, TokenRow
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.source import Source, SourceTensor
from evomerge.checkpoint.tensors import StoredTensor, TensorKey
from evomerge.errors import InputError, error_context


class Vocabularies:
    """Compares the vocabularies of the sources, and remaps their embeddings and heads to a common one."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    @cached_property
    def differ(self) -> bool:
        """Returns whether the sources differ in `vocab_size` or in the id of any token."""
        first, *others = self._sources.values()
        if any(other.config.get("vocab_size") != first.config.get("vocab_size") for other in others):
            return True
        # Equal files settle it without transformers, which is slow to import.
        if all(other.aux_files.only(TOKENIZER_FILES) == first.aux_files.only(TOKENIZER_FILES) for other in others):
            return False
        return any(ids != next(iter(self._ids.values())) for ids in self._ids.values())

    @cached_property
    def _ids(self) -> dict[str, dict[str, int]]:
        """Returns each source's token ids, for the tokens that have a row in its embedding."""
        ids = {}
        for name, source in self._sources.items():
            with error_context(f"model '{name}'"):
                if not source.by_token:
                    raise InputError("it has no embedding of `vocab_size` rows, so its tokens cannot be matched")
                tokens = source.tokenizer().get_vocab()
            ids[name] = {token: index for token, index in tokens.items() if index < source.config["vocab_size"]}
        return ids

    def matched(self, template: Source, tokenizer_source: str, output: Output, base: str | None) -> dict[str, Source]:
        """Returns the sources with their embedding and head rows in the order of the template's tokenizer.

        `tokenizer_source` names the source whose tokenizer the template's was extended from.
        """
        wanted = template.tokenizer().get_vocab()
        known = set(output.tokens).union(*self._ids.values())
        tokens = 1 + max(index for token, index in wanted.items() if token in known)
        multiple = output.pad_to_multiple_of
        # A tokenizer may have tokens that no source has a row for. They get the mean row, as padding does.
        least = 1 + max(wanted.values())
        size = (
            least + -least % multiple if multiple else max(least, self._sources[tokenizer_source].config["vocab_size"])
        )
        names = list(self._sources)
        own = np.full((len(names), tokens), -1)
        for rows, ids in zip(own, self._ids.values(), strict=True):
            common = [token for token in ids if token in wanted]
            rows[[wanted[token] for token in common]] = [ids[token] for token in common]
        # A row that a source lacks is taken from the base, or else is the mean over the sources that have it.
        fallbacks = own.copy()
        if base is not None:
            fallbacks[np.ix_([name != base for name in names], own[names.index(base)] >= 0)] = -1
        for token, row in output.tokens.items():
            fallbacks[:, wanted[token]] = [self._row(token, row) if name == row.source else -1 for name in names]
            if row.force:
                own[:, wanted[token]] = -1

        def remapped(place: int, source: Source) -> Source:
            picks = np.where(own[place] >= 0, -1, fallbacks)
            picks[place] = np.maximum(picks[place], own[place])
            if source.config["vocab_size"] == size and np.array_equal(own[place], np.arange(tokens)):
                return source
            tensors = {**source.tensors, **{key: self._gathered(key, picks, size) for key in source.by_token}}
            rows = source.config["vocab_size"]  # Gemma 4 has a second embedding, with a key for its size
            sizes = {
                key: size for key, value in source.config.items() if key.startswith("vocab_size") and value == rows
            }
            return source._replace(tensors=tensors, config=source.config | sizes)

        return {name: remapped(place, source) for place, (name, source) in enumerate(self._sources.items())}

    def _row(self, token: str, row: TokenRow) -> int:
        ids = self._ids[str(row.source)]
        index = ids.get(row.token or token) if row.token_id is None else row.token_id
        if index is None or index >= self._sources[str(row.source)].config["vocab_size"]:
            raise InputError(f"'{row.source}' has no token {row.token_id or row.token or token!r} to take a row from")
        return index

    def _gathered(self, key: TensorKey, picks: np.ndarray, size: int) -> SourceTensor:
        used = np.flatnonzero((picks >= 0).any(1))
        tensors = [source.tensors.get(key) for source in self._sources.values()]
        parts = tuple(part for place in used if isinstance(part := tensors[place], StoredTensor | LoraTensor))
        if len(parts) < len(used) or len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"the sources' {key} differ in width. Only models of one width can be merged")
        return RemappedRows(parts, picks[used].tobytes(), (size, *parts[0].shape[1:]))
