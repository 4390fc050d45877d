"""Reads YAML files with line numbers and size limits, and writes YAML that reads back unchanged."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from evomerge.errors import InputError, KeyPath

MAX_FILE_BYTES = 16 << 20
MAX_NESTING = 32
MAX_VALUES = 1_000_000
MERGE_SIZE_FACTOR = 16  # multiplies the size limits: a large mixture of experts has a million coefficients


class YamlFile(NamedTuple):
    """Holds the content of a YAML file, and the node tree that gives its line numbers."""

    name: str
    folder: Path  # relative paths in the file start from here
    content: dict[str, Any]
    tree: yaml.Node | None = None

    def line(self, place: KeyPath) -> int | None:
        """Returns the line number of the value at `place`, or else of the nearest value that encloses it."""
        node, line = self.tree, None
        for step in place:
            if isinstance(node, yaml.MappingNode):
                entries = {key.value: (key, value) for key, value in node.value if isinstance(key.value, str)}
            else:
                entries = (
                    {str(i): (v, v) for i, v in enumerate(node.value)} if isinstance(node, yaml.SequenceNode) else {}
                )
            if str(step) not in entries:
                break
            start, node = entries[str(step)]
            line = start.start_mark.line + 1
        return line


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a key given twice, where plain YAML would silently keep the last."""

    last_key_wins = False

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        """Keeps scalars such as no, 007, 12:30 or a date as strings, since they may be labels."""
        tag = str(super().resolve(kind, value, implicit))
        is_text = tag.endswith(":timestamp") or (tag.endswith(":bool") and value.lower() not in ("true", "false"))
        is_text |= tag.endswith((":int", ":float")) and bool(re.match(r"[-+]?0\d|.*:", value))
        return "tag:yaml.org,2002:str" if is_text else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not self.last_key_wins:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return dict(super().construct_mapping(node, deep))


def read_yaml(path: Path, last_key_wins_with: str | None = None, room: int = 1) -> YamlFile:
    """Reads a file of one YAML mapping, as `read_documents` does."""
    first, *others = read_documents(path, last_key_wins_with, room)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} documents, divided by ---, and must hold one")
    return first


def read_documents(path: Path, last_key_wins_with: str | None = None, room: int = 1) -> list[YamlFile]:
    """Reads a file of one or more YAML mappings, and raises `InputError` if it is malformed or too large.

    Duplicate keys are refused, unless the file has the top-level key `last_key_wins_with`: then the last one counts.
    `room` multiplies the limits on bytes and values.
    """
    try:
        with path.open("rb") as file:
            content = file.read(room * MAX_FILE_BYTES + 1)
        if len(content) > room * MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {room * MAX_FILE_BYTES >> 20} MB")
        _check_size(content, path, room * MAX_VALUES)
        loader, documents = _Loader(content), []
        while loader.check_node():
            tree = loader.get_node()
            loader.last_key_wins = YamlFile("", path, {}, tree).line((str(last_key_wins_with),)) is not None
            if (document := loader.construct_document(tree)) is not None:
                documents.append(YamlFile(str(path), path.resolve().parent, document, tree))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not documents or not all(isinstance(each.content, dict) for each in documents):
        raise InputError(f"{path} must hold keys and values")
    return documents


def _check_size(content: bytes, path: Path, most: int) -> None:
    """Refuses too deep a nesting or too many values, counting aliases as expanded, before anything is built."""
    values, anchored = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING or values > most:
            raise InputError(f"{path} nests deeper than {MAX_NESTING} levels or holds over {most:,} values")


class _Dumper(yaml.SafeDumper):
    """Writes a list of plain values, or a text with line breaks, on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, list | dict) for item in sequence))

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


def to_yaml(document: Any) -> str:
    """Returns the document as YAML, with its keys in their given order."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=False, width=120)
