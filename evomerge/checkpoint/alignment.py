"""Aligns the sources to one vocabulary and to either tied or untied heads, and applies the `output` settings."""

from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from evomerge.checkpoint.architecture import hf_config, with_defaults
from evomerge.checkpoint.aux_files import PROCESSOR_FILES, AuxFiles
from evomerge.checkpoint.compatibility import check_shapes
from evomerge.checkpoint.layout import in_memory_layout
from evomerge.checkpoint.output import UNION, Output
from evomerge.checkpoint.source import Source, SourceTensor, VLMParts
from evomerge.checkpoint.tensors import TOWERS, TensorKey, is_head
from evomerge.checkpoint.tokenizer_union import extend_tokenizer
from evomerge.checkpoint.vocabulary import Vocabularies
from evomerge.errors import InputError, suggestion

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_STRUCTURAL_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings")


def align(sources: dict[str, Source], output: Output, base: str | None) -> dict[str, Source]:
    """Returns the sources in a form in which they can be merged tensor by tensor.

    The source that `output.like` names comes back with the result's config and auxiliary files.
    """
    like = str(output.like)
    tokenizer_source = like if output.tokenizer in (None, UNION) else str(output.tokenizer)
    sources = _untie_heads(_with_prediction_head(_in_one_layout(sources), base))
    sources = _with_towers(sources, sources[like]) if output.merge_towers else sources
    template, vocabularies = _with_tokenizer_of(sources[like], sources[tokenizer_source]), Vocabularies(sources)
    if output.tokenizer == UNION or output.tokens:
        others = list(sources.values()) if output.tokenizer == UNION else []
        template = template._replace(
            aux_files=extend_tokenizer(sources[tokenizer_source], template.aux_files, others, output.tokens)
        )
    if vocabularies.differ or output.tokens or output.pad_to_multiple_of:
        template = _with_image_tokens(template, sources[like])
        sources = vocabularies.matched(template, tokenizer_source, output, base)
        config = template.config | {
            key: value for key, value in sources[like].config.items() if key.startswith("vocab_size")
        }
        template = template._replace(config=config, tensors=sources[like].tensors)
    check_shapes(sources)
    return sources | {like: _with_overrides(_with_chat_template(template, sources, output), output)}


def _in_one_layout(sources: dict[str, Source]) -> dict[str, Source]:
    """If some sources store each expert alone and others stack them, stacks those of all."""
    layouts = {frozenset(key.role for key in each.tensors if key.layer is not None) for each in sources.values()}
    if len(layouts) == 1 or len({each.config.get("model_type") for each in sources.values()}) > 1:
        return sources
    return {
        name: source._replace(tensors=in_memory_layout(source.config, source.naming, source.tensors))
        for name, source in sources.items()
    }


def _with_towers(sources: dict[str, Source], like: Source) -> dict[str, Source]:
    """Adds each source's towers to the tensors that are merged. A text model gets those of `like`."""
    if like.vlm is None:
        raise InputError("output.merge_towers: `output.like` is not a vision-language model")

    def towers(vlm: VLMParts) -> dict[TensorKey, SourceTensor]:
        return {TensorKey(None, TOWERS + name): tensor for name, tensor in vlm.non_text_tensors.items()}

    return {
        name: each._replace(tensors={**each.tensors, **towers(each.vlm or like.vlm)}) for name, each in sources.items()
    }


def _with_prediction_head(sources: dict[str, Source], base: str | None) -> dict[str, Source]:
    """Gives each source that lacks a multi-token prediction head that of the base, or else of the first with one."""
    donors = (sources[name].prediction_head for name in (base, *sources) if name in sources)
    head = next(filter(None, donors), {})
    return {
        name: source._replace(tensors={**head, **source.tensors}) if head else source
        for name, source in sources.items()
    }


def _untie_heads(sources: dict[str, Source]) -> dict[str, Source]:
    """If any source has an untied head, gives each tied source its embedding as a separate head."""
    heads = (key for source in sources.values() for key in source.by_token if key.role.endswith("weight"))
    head: TensorKey | None = next(filter(is_head, heads), None)

    def untied(source: Source) -> Source:
        if head is None or head in source.tensors or not source.by_token:
            return source
        tensors = {**source.tensors, head: source.tensors[source.by_token[0]]}
        return source._replace(tensors=tensors, config=source.config | {"tie_word_embeddings": False})

    return {name: untied(source) for name, source in sources.items()}


def _with_tokenizer_of(template: Source, tokenizer_source: Source) -> Source:
    """Returns the template with another source's auxiliary files and special token ids, but its own processor."""
    if tokenizer_source is template:
        return template
    config = template.config | {key: tokenizer_source.config.get(key) for key in _SPECIAL_IDS}
    aux_files = tokenizer_source.aux_files.without(PROCESSOR_FILES) | template.aux_files.only(PROCESSOR_FILES)
    return template._replace(config=config, aux_files=AuxFiles(aux_files))


def _with_image_tokens(template: Source, original: Source) -> Source:
    """Renumbers the image tokens in a vision-language config for the template's new tokenizer."""
    if template.vlm is None:
        return template
    old, new = (each.tokenizer() for each in (original, template))
    config = dict(template.vlm.config)
    for key, index in template.vlm.config.items():
        if key.endswith(("_token_id", "_token_index")) and key not in _SPECIAL_IDS and isinstance(index, int):
            if (token := old.convert_ids_to_tokens(index)) not in new.get_vocab():
                raise InputError(f"the result's vocabulary lacks {token}, which marks images; set `tokenizer: union`")
            config[key] = new.convert_tokens_to_ids(token)
    return template._replace(vlm=template.vlm._replace(config=config))


def _with_chat_template(template: Source, sources: dict[str, Source], output: Output) -> Source:
    if output.chat_template is None:
        return template
    donor = sources[output.chat_source] if output.chat_source else None
    text = donor.aux_files.chat_template if donor else output.chat_template
    if text is None:
        raise InputError(f"output.chat_template: '{output.chat_source}' has no chat template")
    aux_files = template.aux_files.with_chat_template(text)
    tokenizer = aux_files.tokenizer(template.config)
    ours, ends = tokenizer.get_vocab(), _end_of_turn(tokenizer)
    if donor:
        # A turn in this template ends with the donor's end tokens.
        theirs = donor.tokenizer()
        ends = theirs.convert_ids_to_tokens(eos_token_ids(donor.generation_config, theirs))
        if lacking := [token for token in (*ends, *theirs.get_added_vocab()) if token in text and token not in ours]:
            raise InputError(f"the chat template needs {lacking[0]}, which the result lacks; set `tokenizer: union`")
    settings = template.generation_config
    ids = list(dict.fromkeys([*eos_token_ids(settings), *(ours[token] for token in ends if token in ours)]))
    if donor or ids != eos_token_ids(settings):
        aux_files = aux_files.with_json("generation_config.json", settings | {"eos_token_id": ids})
    return template._replace(aux_files=aux_files)


def is_chat_model(source: Source) -> bool:
    """Returns whether a source has a chat template and stops where that ends a turn, as some bases with one do not."""
    if source.aux_files.chat_template is None:
        return False
    tokenizer = source.tokenizer()
    ends = tokenizer.convert_tokens_to_ids(_end_of_turn(tokenizer))
    return not ends or not set(ends).isdisjoint(eos_token_ids(source.generation_config, tokenizer))


def _end_of_turn(tokenizer: Any) -> list[str]:
    """Returns the added token, if any, that the chat template puts right after a reply."""
    turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "REPLY"}]
    after = ""
    with suppress(TemplateError, TypeError):  # a template may need more than these two turns of text
        after = tokenizer.apply_chat_template(turns, tokenize=False).partition("REPLY")[2].lstrip()
    return [token for token in tokenizer.get_added_vocab() if after.startswith(token)]


def _with_overrides(template: Source, output: Output) -> Source:
    config, aux_files = template.config, template.aux_files
    if output.config:
        # A legacy key could contradict an override of its successor.
        config = with_defaults(hf_config(config), {} if "rope_parameters" in output.config else config)
        known = hf_config(config).to_dict().keys() - _STRUCTURAL_KEYS
        for key, value in output.config.items():
            if key not in known:
                raise InputError(f"output.config cannot set '{key}'.{suggestion(key, known)}")
            are_dicts = isinstance(value, dict) and isinstance(config.get(key), dict)
            config[key] = config[key] | value if are_dicts else value
        if "rope_theta" in template.config and "rope_theta" in (rope := config.get("rope_parameters") or {}):
            scaling = None if rope.get("rope_type") == "default" else rope
            config |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}  # as transformers 4 reads them
    if output.generation_config:
        settings = template.generation_config | output.generation_config
        settings.pop("_from_model_config", None)  # or transformers may rebuild it from the config
        aux_files = aux_files.with_json("generation_config.json", settings)
    return template._replace(config=config, aux_files=aux_files)


def eos_token_ids(generation_config: dict[str, Any], tokenizer: Any = None) -> list[int]:
    """Returns the distinct EOS token ids of a generation config and, if one is given, of a tokenizer."""
    configured = generation_config.get("eos_token_id")
    ids = [
        *(configured if isinstance(configured, list | tuple) else [configured]),
        getattr(tokenizer, "eos_token_id", None),
    ]
    return [each for each in dict.fromkeys(ids) if each is not None]
