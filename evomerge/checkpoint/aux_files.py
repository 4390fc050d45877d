"""Handles the auxiliary files beside the weights: tokenizer, chat template, generation config and image processor."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evomerge.checkpoint.architecture import hf_config
from evomerge.errors import InputError, error_context

# Only files that a loader reads are copied, because anything else in a source's folder may be private.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json",
    "vocab.json", "vocab.txt", "merges.txt",
    "tokenizer.model", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9]m[0-9]",
    "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json",
)  # fmt: skip
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_SENTENCE_TRANSFORMERS_FILES = (
    "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json",
)  # fmt: skip
AUX_FILES = (
    *_SENTENCE_TRANSFORMERS_FILES,
    NAMED_TEMPLATES,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)


class AuxFiles(dict[str, bytes]):
    """Maps the name of each auxiliary file to its contents."""

    def only(self, patterns: tuple[str, ...]) -> "AuxFiles":
        """Returns the files whose names match any of these glob patterns."""
        return AuxFiles({name: self[name] for name in self if any(map(Path(name).match, patterns))})

    def without(self, patterns: tuple[str, ...]) -> "AuxFiles":
        """Returns the files whose names match none of these glob patterns."""
        return AuxFiles({name: self[name] for name in self if name not in self.only(patterns)})

    def without_paths(self) -> "AuxFiles":
        """Drops the settings in which transformers notes where it loaded a tokenizer or processor from."""
        cleaned = self
        for name in self.only(("*_config.json",)):
            settings = self.json(name)
            paths = [key for key in settings if key.endswith(("name_or_path", "_file", "cache_dir")) and settings[key]]
            if paths:
                cleaned = cleaned.with_json(name, {key: settings[key] for key in settings if key not in paths})
        return cleaned

    def json(self, name: str) -> dict[str, Any]:
        """Returns the parsed contents of a JSON file, or an empty dict if there is no such file."""
        with error_context(f"cannot read {name}", ValueError, TypeError):
            return dict(json.loads(self.get(name, b"{}")))

    def with_json(self, name: str, content: dict[str, Any]) -> "AuxFiles":
        """Returns a copy in which the named file holds `content` as JSON."""
        return AuxFiles(self | {name: json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"})

    @property
    def chat_template(self) -> str | None:
        """Returns the default chat template, from whichever file holds it, or None."""
        if "chat_template.jinja" in self:
            return self["chat_template.jinja"].decode()
        saved = (self.json("tokenizer_config.json") | self.json("chat_template.json")).get("chat_template")
        return {each["name"]: each["template"] for each in saved}.get("default") if isinstance(saved, list) else saved

    def with_chat_template(self, template: str) -> "AuxFiles":
        """Returns a copy whose only chat template is this one, in `chat_template.jinja`."""
        settings = {key: value for key, value in self.json("tokenizer_config.json").items() if key != "chat_template"}
        others = self.without(("chat_template.*", NAMED_TEMPLATES)).with_json("tokenizer_config.json", settings)
        return AuxFiles(others | {"chat_template.jinja": template.encode()})

    @contextmanager
    def in_a_folder(self) -> Iterator[Path]:
        """Yields a temporary folder that holds these files."""
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), self)
            yield Path(folder)

    def tokenizer(self, config: dict[str, Any]) -> Any:
        """Loads the transformers tokenizer from these files, without running remote code."""
        from transformers import AutoTokenizer

        if not self.only(TOKENIZER_FILES):
            raise InputError("it has no tokenizer")
        with error_context("its tokenizer cannot be loaded", Exception), self.in_a_folder() as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=hf_config(config), trust_remote_code=False)
        tokenizer.chat_template = tokenizer.chat_template or self.chat_template  # it may be in a processor's file
        return tokenizer


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes files, whose names may include a subfolder, into a folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
