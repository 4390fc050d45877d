"""Opens checkpoints and LoRA adapters as sources, without loading their weights into memory."""

import math
import re
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from evomerge.checkpoint.architecture import (
    CONV1D_FAMILIES,
    LANGUAGE_MODEL_PREFIX,
    OUTSIDE_THE_LANGUAGE_MODEL,
    float32_modules,
    hf_config,
    stated_depth,
    ties_embeddings,
    with_defaults,
)
from evomerge.checkpoint.aux_files import AUX_FILES, NAMED_TEMPLATES, TOKENIZER_FILES, AuxFiles
from evomerge.checkpoint.layout import in_memory_layout, weightless_model
from evomerge.checkpoint.location import Location, files_matching, weight_stamps
from evomerge.checkpoint.lora import apply_lora
from evomerge.checkpoint.quantisation import check_readable, dequantised, unquantised
from evomerge.checkpoint.source import Source, SourceTensor, VLMParts
from evomerge.checkpoint.tensors import (
    StoredTensor,
    TensorKey,
    TensorNames,
    check_floating_point,
    is_head,
    list_checkpoint,
    read_json,
    same_values,
)
from evomerge.errors import ErrorCollector, InputError, error_context


def open_sources(
    locations: dict[str, Location], base: Location | None = None, faults: ErrorCollector | None = None
) -> dict[str, Source]:
    """Opens the checkpoint or adapter at each location, and returns the sources by name.

    `base` is the recipe's base, which an adapter may fall back on. With `faults`, a source that cannot be opened is
    recorded there and left out.
    """
    opener, sources, noted = _Opener(base), {}, faults or ErrorCollector()
    for name, location in locations.items():
        with noted.at("models", name), error_context(f"model '{name}'", OSError):
            sources[name] = opener.open(location)
    if faults is None:
        noted.raise_any()
    return _with_tokenizers({name: _deduplicated(next(iter(sources.values())), s) for name, s in sources.items()})


class _Opener:
    """Opens each location once, so that adapters can share their base."""

    def __init__(self, base: Location | None) -> None:
        self._base = base
        self._opened: dict[Location, Source] = {}

    def open(self, location: Location) -> Source:
        if location not in self._opened:
            # Stamp the files before hashing them, so that no change goes unseen. The Hub's files never change.
            stamps = weight_stamps(location.path) if location.path else {}
            check_readable(location)
            folder, pinned = location.fetch()
            is_adapter = files_matching(folder, ("adapter_model.*",)) or not (folder / "config.json").exists()
            opening = self._adapter if is_adapter and (folder / "adapter_config.json").exists() else _checkpoint
            source = opening(folder, pinned)
            self._opened[location] = source._replace(stamps={**source.stamps, **stamps})
        return self._opened[location]

    def _adapter(self, folder: Path, location: Location) -> Source:
        settings = read_json(folder / "adapter_config.json")
        with error_context("its base"):
            base = self.open(location.base or self._base_of(settings, folder))
        stored = {key: tensor for key, tensor in base.tensors.items() if isinstance(tensor, StoredTensor)}
        if len(stored) < len(base.tensors):
            raise InputError("an adapter's base must be a full checkpoint")
        saved = list_checkpoint(folder, "adapter_model")
        check_floating_point(saved.values())
        saved = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
        if base.vlm and (
            in_towers := {name: saved.pop(name) for name in list(saved) if OUTSIDE_THE_LANGUAGE_MODEL.search(name)}
        ):
            base = base._replace(vlm=_with_adapted_towers(base.vlm, in_towers, settings))
        names = {LANGUAGE_MODEL_PREFIX.sub("", name): tensor for name, tensor in saved.items()}
        embedding, model = next(iter(base.by_token), None), None
        if settings.get("target_parameters"):
            stored, model = in_memory_layout(base.config, base.naming, stored), weightless_model(base.config)
        has_conv1d = base.config.get("model_type") in CONV1D_FAMILIES
        tensors = apply_lora(names, settings, stored, embedding, model, has_conv1d=has_conv1d)
        config = base.config | ({"vocab_size": tensors[embedding].shape[0]} if embedding else {})
        if any(map(is_head, tensors.keys() - stored.keys())):
            config["tie_word_embeddings"] = False
        own = _aux_files(folder)
        inherited = base.aux_files.without((*TOKENIZER_FILES, "chat_template.*", NAMED_TEMPLATES))
        aux_files = AuxFiles((inherited if "tokenizer_config.json" in own else base.aux_files) | own)
        location = location.model_copy(update={"base": base.location})
        return base._replace(location=location, config=config, tensors=tensors, aux_files=aux_files, folder=folder)

    def _base_of(self, settings: dict[str, Any], folder: Path) -> Location:
        """Returns the location of the base that the adapter's config names.

        The recipe's base is used instead only if it has the same name, or if the config names none.
        """
        declared, base = settings.get("base_model_name_or_path"), self._base
        advice = "say where its base is, with {adapter: ..., base: ...}"
        if not declared:
            if base is None:
                raise InputError(f"the adapter does not name it; {advice}")
            return base
        named = Location.named_by(folder, declared)
        if (original := unquantised(named)) != named:  # QLoRA
            named, settings = original, {}  # a revision belongs to the quantised copy
        if named.hub and settings.get("revision") not in (None, "main"):
            return named.model_copy(update={"revision": settings["revision"]})
        exists, last_name = named.path and named.path.exists(), PureWindowsPath(str(named)).name  # either kind of slash
        if base and not exists and last_name == Path(str(base)).name and not (base.hub and named.revision):
            return base
        if (named.hub and not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", named.hub)) or (named.path and not exists):
            other = ", and the recipe's base has another name" if base else ""
            raise InputError(f"it was trained on {declared}, which is not here{other}; {advice}")
        return named


def _checkpoint(folder: Path, location: Location) -> Source:
    if files_matching(folder, ("*.gguf",)) and not files_matching(folder, ("*.safetensors", "*.bin")):
        raise InputError(f"{location} holds only GGUF files; merge the unquantised model that they were made from")
    if not (folder / "config.json").exists():
        raise InputError(f"{location} holds neither config.json nor adapter_config.json")
    config, stored = dequantised(read_json(folder / "config.json"), list_checkpoint(folder, "model", "pytorch_model"))
    check_floating_point(stored.values())
    vlm = None
    if config.get("text_config") or config.get("vision_config"):
        config, stored, vlm = _language_model(config, stored)
    if patterns := float32_modules(config):
        stored = {
            name: t._replace(keeps_float32=bool(re.search("|".join(patterns), name))) for name, t in stored.items()
        }
    naming = TensorNames(stored, stated_depth(config) if config.get("num_nextn_predict_layers") else None)
    tensors = {naming.key(name): tensor for name, tensor in stored.items()}
    sizes = Counter[torch.dtype]()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    source = Source(location, config, naming, tensors, sizes.most_common(1)[0][0], _aux_files(folder), folder, vlm)
    head = next((key for key in source.by_token[1:] if is_head(key) and key.role.endswith("weight")), None)
    if head and ties_embeddings(config):
        if same_values(tensors[head], tensors[source.by_token[0]]):
            del tensors[head]
        else:
            config["tie_word_embeddings"] = False
    return source


def _language_model(
    config: dict[str, Any], stored: dict[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor], VLMParts]:
    """Splits a vision-language model into its language model's config and tensors, and the remaining parts."""
    non_text_tensors = {name: tensor for name, tensor in stored.items() if OUTSIDE_THE_LANGUAGE_MODEL.search(name)}
    inner = {name: tensor for name, tensor in stored.items() if name not in non_text_tensors}
    text_config = with_defaults(hf_config(config).get_text_config(), config.get("text_config") or config)
    text_config["tie_word_embeddings"] = not any(name.endswith("lm_head.weight") for name in inner)
    renamed = {LANGUAGE_MODEL_PREFIX.sub("", name): tensor for name, tensor in inner.items()}
    return text_config, renamed, VLMParts(config | {"tie_word_embeddings": None}, TensorNames(inner), non_text_tensors)


def _with_adapted_towers(vlm: VLMParts, saved: dict[str, StoredTensor], settings: dict[str, Any]) -> VLMParts:
    """Applies the part of an adapter that lies outside the language model."""

    def key_of(name: str) -> TensorKey:  # releases of transformers put these two prefixes in different places
        return TensorKey(None, re.sub(r"^model\.|(?<=\.)vision_model\.", "", name))

    base = {key_of(name): t for name, t in vlm.non_text_tensors.items() if isinstance(t, StoredTensor)}
    adapted = apply_lora(saved, settings, base, None, key_of=key_of)
    return vlm._replace(non_text_tensors={name: adapted[key_of(name)] for name in vlm.non_text_tensors})


def _aux_files(folder: Path) -> AuxFiles:
    files = AuxFiles(
        {file.relative_to(folder).as_posix(): file.read_bytes() for file in files_matching(folder, AUX_FILES)}
    )
    if other := re.search(
        rb"sentence_transformers[\w.]*\.(?!Transformer\"|Pooling\"|Normalize\")(\w+)\"", files.get("modules.json", b"")
    ):
        raise InputError(f"its sentence-transformers module {other[1].decode()} cannot be merged")
    return files.without_paths()


def _deduplicated(first: Source, source: Source) -> Source:
    """Replaces each tensor that equals the first source's by that same tensor, so that it is never merged."""

    def shared(key: TensorKey, tensor: SourceTensor) -> SourceTensor:
        original = first.tensors.get(key)
        if isinstance(tensor, StoredTensor) and isinstance(original, StoredTensor) and same_values(tensor, original):
            return original
        return tensor

    return source._replace(tensors={key: shared(key, tensor) for key, tensor in source.tensors.items()})


def _with_tokenizers(sources: dict[str, Source]) -> dict[str, Source]:
    """Gives a source that was saved without a tokenizer that of the first source with the same `vocab_size`."""

    def completed(source: Source) -> Source:
        alike = (each for each in sources.values() if each.config.get("vocab_size") == source.config.get("vocab_size"))
        donor = next((each for each in (source, *alike) if each.aux_files.only(TOKENIZER_FILES)), source)
        return source._replace(aux_files=AuxFiles(donor.aux_files.only(TOKENIZER_FILES) | source.aux_files))

    return {name: completed(source) for name, source in sources.items()}
