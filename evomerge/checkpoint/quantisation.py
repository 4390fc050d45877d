"""Recognises quantised checkpoints, and finds the model that a bitsandbytes copy was made from."""

import re
from pathlib import Path

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.tensors import read_json

_BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$")


def is_quantised(location: Location) -> bool:
    """Returns whether a checkpoint's config says that it is quantised. No weights are downloaded."""
    config = location.fetch_configs() / "config.json"
    return config.exists() and bool(read_json(config).get("quantization_config"))


def unquantised(location: Location) -> Location:
    """Returns the original of a bitsandbytes copy, by the suffix that such copies have, or else the same location."""
    if (name := _BITSANDBYTES_SUFFIX.sub("", str(location))) == str(location):
        return location
    if location.path and location.path.is_dir() and not is_quantised(location):  # it was dequantised in place
        return location
    return Location(hub=name) if location.hub else Location(path=Path(name))
