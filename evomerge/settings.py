"""The base of all settings, and how a YAML file becomes one."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from evomerge.errors import InputError, suggestion

MAX_FILE_BYTES = 16 << 20
MAX_NESTING = 32
MAX_VALUES = 1_000_000


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and (unknown := [str(key) for key in given if key not in cls.model_fields]):
            raise ValueError(" ".join(f"unknown key '{key}'.{suggestion(key, cls.model_fields)}" for key in unknown))
        return given

    @classmethod
    def read(cls, path: Path) -> Self:
        document = _read_yaml(path)
        try:
            return cls.model_validate(document, context={"folder": path.resolve().parent})
        except ValidationError as error:
            faults = "\n".join(f"  {_describe(fault, document)}" for fault in error.errors())
            raise InputError(f"{path} is not valid:\n{faults}") from error


def beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or {}).get("folder", Path()) / path.expanduser()).resolve()


LocalPath = Annotated[Path, AfterValidator(beside_the_file)]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a key given twice, where plain YAML would silently keep the last."""

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        """Labels such as no, 007, 12:30 or a date stay as they were typed."""
        tag = str(super().resolve(kind, value, implicit))
        is_text = tag.endswith(":timestamp") or (tag.endswith(":bool") and value.lower() not in ("true", "false"))
        is_text |= tag.endswith((":int", ":float")) and bool(re.match(r"[-+]?0\d|.*:", value))
        return "tag:yaml.org,2002:str" if is_text else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return dict(super().construct_mapping(node, deep))


def _read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB")
        _check_size(content, path)
        document = yaml.load(content, _Loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys and values")
    return document


def _check_size(content: bytes, path: Path) -> None:
    """Counts values with aliases expanded, before anything is built."""
    values, anchored = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING or values > MAX_VALUES:
            raise InputError(f"{path} nests deeper than {MAX_NESTING} levels or holds over {MAX_VALUES:,} values")


def _describe(fault: Any, document: Any) -> str:
    """Names the place by the user's own keys, without pydantic's labels for union members."""
    place, node = "", document
    for step in fault["loc"]:
        if isinstance(node, list) and isinstance(step, int):
            place, node = f"{place}[{step}]", node[step]
        elif isinstance(node, dict) and step in node:
            place, node = f"{place}.{step}", node[step]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        message = f"'{fault['loc'][-1]}' is missing"
    elif fault["type"] != "value_error" and isinstance(fault["input"], str | int | float):
        message += f", not {fault['input']!r:.60}"
    return f"{place.lstrip('.')}: {message}" if place else message
