"""Defines the pydantic base class of all settings, and helpers for their validators."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator

from evomerge.errors import ValidationIssue, unknown_name

MAX_ERRORS = 50


class InvalidSettings(ValueError):
    """Lets a validator report several faults, or a nested one. Their places are relative to the validated value."""

    def __init__(self, faults: Sequence[ValidationIssue]) -> None:
        super().__init__(" ".join(fault.message for fault in faults))
        self.faults = faults


class Settings(BaseModel):
    """Serves as the base of all settings: a frozen model that refuses unknown keys and suggests the closest one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        known = cls.model_fields
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            unknown = [key for key in given if key not in known][:MAX_ERRORS]
            if unknown:
                raise InvalidSettings([unknown_name((key,), "key", str(key), known) for key in unknown])
        return given


def folder_of(info: ValidationInfo) -> Path:
    """Returns the folder of the file that is being validated, or the working directory if there is none."""
    return Path((info.context or {}).get("folder", ""))


def resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    """Resolves a path relative to the folder of the file that is being validated."""
    return (folder_of(info) / path.expanduser()).resolve()


LocalPath = Annotated[Path, AfterValidator(resolve_relative_path)]
