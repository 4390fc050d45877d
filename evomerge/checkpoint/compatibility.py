"""Checks from their tensor headers and configs whether sources can be merged."""

import re

from evomerge.checkpoint.architecture import KEYS_THAT_CHANGE_THE_ARITHMETIC, hf_config
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import TensorKey
from evomerge.errors import InputError

_HARMLESS = re.compile(r"_token_id$|dtype$|_version$|name_or_path$|^(use_cache|vocab_size|architectures)$")


def check_shapes(sources: dict[str, Source]) -> None:
    """Raises unless the sources have the same tensor names and shapes. Their number of layers may differ."""
    (first_name, first), *others = sources.items()
    expected = _shapes_by_role(first)
    for name, source in others:
        found = _shapes_by_role(source)
        for role in sorted(expected.keys() | found.keys()):
            if role not in expected or role not in found:
                has, lacks = (name, first_name) if role in found else (first_name, name)
                raise InputError(f"'{has}' has a tensor {role} and '{lacks}' has none: they are different designs")
            if expected[role] != found[role]:
                raise InputError(
                    f"the shapes of {role} differ: {list(expected[role])} in '{first_name}' and {list(found[role])} in "
                    f"'{name}'. Only models of one width can be merged"
                )


def check_same_depth(depths: dict[str, int]) -> None:
    """Raises unless the named models all have the same number of layers."""
    if len(set(depths.values())) > 1:
        listed = ", ".join(f"'{name}' has {depth}" for name, depth in depths.items())
        raise InputError(f"blending needs equally many layers, but {listed}. A data_flow stage can join them")


def check_configs_agree(sources: dict[str, Source], setting: str = "`output: {like: NAME}`") -> None:
    """Raises if the sources' configs differ in a setting that changes what the same weights compute."""
    (first_name, first), *others = sources.items()
    for name, source in others:
        if conflicts := config_conflicts(first, source):
            key, (expected, found) = next(iter(conflicts.items()))
            raise InputError(
                f"{key} is {expected} in '{first_name}' but {found} in '{name}'. "
                f"Set {setting} to say whose config the merge takes"
            )


def config_conflicts(*pair: Source) -> dict[str, tuple[object, ...]]:
    """Returns both values of each setting by which two models would compute differently with the same weights."""
    first, second = ({key: each.config[key] for key in each.config if not _HARMLESS.search(key)} for each in pair)
    if first == second:  # which spares the slow import of transformers
        return {}
    configs = [hf_config(source.config) for source in pair]
    values = {key: tuple(getattr(config, key, None) for config in configs) for key in KEYS_THAT_CHANGE_THE_ARITHMETIC}
    return {key: both for key, both in values.items() if both[0] != both[1]}


def _shapes_by_role(source: Source) -> dict[str, tuple[int, ...]]:
    return {str(TensorKey(None if key.layer is None else 0, key.role)): t.shape for key, t in source.tensors.items()}
