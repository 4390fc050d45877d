"""Runs generation requests with images through lm-eval's own multimodal model."""

import io
import json
from collections.abc import Sequence
from typing import Any

import torch

from evomerge.checkpoint.aux_files import AuxFiles
from evomerge.engine.requests import Completion, GenerateRequest
from evomerge.errors import InputError, error_context

_BATCH = 8


def encode_pngs(images: Sequence[Any]) -> tuple[bytes, ...]:
    """Returns each PIL image as the bytes of an RGB PNG file."""
    files = []
    for image in images:
        if not hasattr(image, "save"):
            raise InputError(f"doc_to_image must give images, not {type(image).__name__}")
        image.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
        files.append(file.getvalue())
    return tuple(files)


def as_conversation(messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
    """Returns the messages as JSON, in place of the chat template, which only the processor can apply to images."""
    return json.dumps([messages, add_generation_prompt])


class VLMRunner:
    """Generates text with a vision-language model by wrapping it in lm-eval's `HFMultimodalLM`."""

    def __init__(self, model: Any, aux_files: AuxFiles) -> None:
        from lm_eval.models.hf_vlms import HFMultimodalLM

        with error_context("its processor cannot be loaded", OSError, ImportError), aux_files.in_a_folder() as folder:
            model.config.save_pretrained(folder)
            model.name_or_path = str(folder)
            self._model = HFMultimodalLM(model, batch_size=_BATCH)

    def generate(self, requests: Sequence[GenerateRequest]) -> list[Completion]:
        """Returns a completion for each request, all of which must have images."""
        completions: dict[GenerateRequest, Completion] = {}
        for is_chat in (False, True):  # lm-eval cannot mix chat and plain prompts in one call
            if group := [request for request in requests if request.multimodal and request.multimodal[1] == is_chat]:
                self._model.chat_applied = is_chat
                with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
                    torch.manual_seed(group[0].seed)
                    texts = self._model.generate_until([*map(self._instance, group)], disable_tqdm=True)
                completions |= {request: Completion(text, False) for request, text in zip(group, texts, strict=True)}
        return [completions[request] for request in requests]

    def _instance(self, request: GenerateRequest) -> Any:
        from lm_eval.api.instance import Instance
        from PIL import Image

        assert request.multimodal is not None
        text, is_chat, files = request.multimodal
        prompt = self._model.apply_chat_template(*json.loads(text)) if is_chat else text
        settings = dict(request.options) | {"until": list(request.stops), "max_gen_toks": request.max_tokens}
        images = [Image.open(io.BytesIO(file)) for file in files]
        return Instance("generate_until", {}, (prompt, settings, {"visual": images}), 0)
