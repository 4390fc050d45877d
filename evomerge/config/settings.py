"""The base of all settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator

from evomerge.errors import Fault, unknown_name

MOST_FAULTS = 50


class Invalid(ValueError):
    """What a validator raises for several faults, or for one further in. The places start from its own value."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(" ".join(fault.message for fault in faults))
        self.faults = faults


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        known = cls.model_fields
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            unknown = [key for key in given if key not in known][:MOST_FAULTS]
            if unknown:
                raise Invalid([unknown_name((key,), "key", str(key), known) for key in unknown])
        return given


def folder_of(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""))


def beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (folder_of(info) / path.expanduser()).resolve()


LocalPath = Annotated[Path, AfterValidator(beside_the_file)]
