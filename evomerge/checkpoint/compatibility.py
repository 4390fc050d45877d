"""Whether sources can be merged, judged by their headers, configs and tokenizers."""

from typing import Any

from evomerge.checkpoint.layer_config import stock_config
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import Key
from evomerge.errors import InputError, blaming

_SETTINGS_THAT_CHANGE_THE_MATHS = (
    "model_type",
    "num_attention_heads",
    "num_key_value_heads",
    "rope_parameters",
    "rms_norm_eps",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "hidden_act",
    "hidden_activation",
    "activation_function",
    "sliding_window",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_experts_per_tok",
)


def check_shapes(sources: dict[str, Source]) -> None:
    """Sources may differ in depth, but not in what their layers and ends hold."""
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
                    f"'{name}'. Only models of one width and vocabulary can be merged"
                )


def check_same_depth(sources: dict[str, Source]) -> None:
    if len({source.depth for source in sources.values()}) > 1:
        depths = ", ".join(f"'{name}' has {source.depth}" for name, source in sources.items())
        raise InputError(f"blending needs equally many layers, but {depths}. A data_flow stage can join them")


def check_settings(sources: dict[str, Source]) -> None:
    configs = {name: stock_config(source.config) for name, source in sources.items()}
    (first_name, first), *others = configs.items()
    for name, config in others:
        for key in _SETTINGS_THAT_CHANGE_THE_MATHS:
            if (expected := getattr(first, key, None)) != (found := getattr(config, key, None)):
                raise InputError(
                    f"{key} is {expected} in '{first_name}' but {found} in '{name}'. "
                    "Set `output: {like: NAME}` to say whose config the merge takes"
                )


def check_vocabularies(sources: dict[str, Source]) -> None:
    """Rows are merged by position, so no id may mean two different tokens."""
    meanings: dict[int, tuple[str, str]] = {}
    for name, source in {source.tokenizer_folder: (name, source) for name, source in sources.items()}.values():
        with blaming(f"model '{name}'"):
            vocabulary = load_tokenizer(source).get_vocab()
        for token, index in sorted(vocabulary.items()):
            other_token, other = meanings.setdefault(index, (token, name))
            if other_token != token and other != name:
                raise InputError(f"token {index} is {other_token!r} in '{other}' but {token!r} in '{name}'")


def load_tokenizer(source: Source) -> Any:
    from transformers import AutoTokenizer

    if not any(file.name != "generation_config.json" for file in source.companion_files()):
        raise InputError(f"{source.location} holds no tokenizer")
    with blaming("its tokenizer cannot be loaded", Exception):
        config = stock_config(source.config)
        return AutoTokenizer.from_pretrained(source.tokenizer_folder, config=config, trust_remote_code=False)


def _shapes_by_role(source: Source) -> dict[str, tuple[int, ...]]:
    return {str(Key(None if key.layer is None else 0, key.role)): t.shape for key, t in source.tensors.items()}
