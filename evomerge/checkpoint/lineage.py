"""What a model says about itself, in its card and configs. No weights are fetched."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.tensors import read_json
from evomerge.errors import InputError

_GENERATIONS = 6


def card_data(folder: Path) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, yaml.YAMLError):  # a card is optional
        return metadata_load(folder / "README.md") or {}
    return {}


def lineage(location: Location) -> list[Location]:
    """The model, what it was tuned from, what that was tuned from, and so on."""
    line, parent = [location], _parent(location)
    with suppress(InputError):  # an ancestor may be gated or gone
        while parent is not None and parent not in line and len(line) < _GENERATIONS:
            line.append(parent)
            parent = _parent(parent)
    return line


def _parent(location: Location) -> Location | None:
    folder = location.fetch_papers()
    configs = {
        file.name: read_json(file) for file in (folder / "adapter_config.json", folder / "config.json") if file.exists()
    }
    if not configs:
        raise InputError(f"{location} holds neither config.json nor adapter_config.json")
    on_card = card_data(folder).get("base_model")
    names = [
        configs.get("adapter_config.json", {}).get("base_model_name_or_path"),
        on_card[0] if isinstance(on_card, list) and len(on_card) == 1 else on_card,
        configs.get("config.json", {}).get("_name_or_path"),
    ]
    parents = (Location.named_by(folder, name) for name in names if isinstance(name, str) and name)
    exists = (p for p in parents if (p.path.is_dir() if p.path else re.fullmatch(r"[\w.-]+(/[\w.-]+)?", str(p))))
    return next((parent for parent in exists if str(parent) != str(location)), None)
