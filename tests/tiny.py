"""Tiny models, tasks and recipes, made on the spot."""

import copy
import json
import random

import numpy as np
import torch
import yaml
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaNextImageProcessorPil,
    LlavaNextProcessor,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

LETTERS = "abcdefghijklmnopqrstuvwxyz"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
}
WINDOWED = {"sliding_window": 6, "head_dim": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
VISION |= {"image_size": 8, "patch_size": 4}
SEEING_TEMPLATE = (
    "{% for turn in messages %}Q:{% for part in turn.content %}{{ part.text or '<image>' }}{% endfor %}{% endfor %}A:"
)
FAMILIES = {
    "llama": SIZES,
    "mistral": SIZES | WINDOWED,
    "qwen2": SIZES | WINDOWED | {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3": SIZES | {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": SIZES | WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": SIZES | WINDOWED | {"sliding_window_pattern": 2},
    "phi3": SIZES,
    "olmo2": SIZES,
    "smollm3": SIZES | {"no_rope_layer_interval": 2},
    "gpt2": {"n_embd": 32, "n_head": 4, "n_positions": 96},
    "gpt_neox": {key: size for key, size in SIZES.items() if key != "num_key_value_heads"},
    "mixtral": SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": SIZES
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "bloom": {"hidden_size": 32, "n_head": 4},  # its attention is its own, so it needs the transformers backend
}


def make_tokenizer(adds_bos=False):
    """Characters, and a few longer tokens so that a context and its continuation can run together."""
    merges = [("Ġ", letter) for letter in "abcdefgh"] + [("a", "b"), ("c", "d")]
    tokens = ["<s>", "</s>", *LETTERS, *"ĠĊ:.?QA", *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def make_model(family="llama", layers=3, seed=0, **changes):
    ids = {"vocab_size": len(make_tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(family, **(FAMILIES[family] | ids | {"num_hidden_layers": layers} | changes))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    return perturbed(model, 0.15, seed)


def perturbed(model, size, seed, only=""):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1000 + seed)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter += size * torch.randn(parameter.shape, generator=generator)
    return model


def save(model, folder, adds_bos=False, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer(adds_bos).save_pretrained(folder)
    return folder


def save_with_tokens(model, folder, tokens, padding=0):
    """With these tokens added, each with rows of its own, and further rows that no token has."""
    model, tokenizer = copy.deepcopy(model), make_tokenizer()
    tokenizer.add_tokens(tokens, special_tokens=True)
    torch.manual_seed(len(tokens))
    model.resize_token_embeddings(len(tokenizer) + padding, mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_seeing(language_model, folder, family="llava"):
    """A vision-language model around a copy of this one, with a token for images."""
    tokenizer, vision = make_tokenizer(), CLIPVisionConfig(**VISION)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.pad_token, language_model = tokenizer.eos_token, copy.deepcopy(language_model)
    language_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tiles = {"image_grid_pinpoints": [[8, 8], [8, 16]]} if family == "llava_next" else {}
    config = AutoConfig.for_model(
        family, vision_config=vision, text_config=language_model.config, image_token_index=len(tokenizer) - 1, **tiles
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(language_model.model.state_dict())
    model.lm_head.load_state_dict(language_model.lm_head.state_dict())
    model.save_pretrained(folder)
    kind, pictures = (
        (LlavaNextProcessor, LlavaNextImageProcessorPil) if tiles else (LlavaProcessor, CLIPImageProcessorPil)
    )
    kind(
        pictures(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}, **tiles), tokenizer, patch_size=4,
        vision_feature_select_strategy="default", num_additional_image_tokens=1, chat_template=SEEING_TEMPLATE,
    ).save_pretrained(folder)  # fmt: skip
    return folder


def write_pictures(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(count)]


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)


def words(rng, count):
    return " ".join("".join(rng.choices(LETTERS[:10], k=rng.randint(1, 3))) for _ in range(count))


def random_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"text": words(rng, rng.randint(1, 4)), "options": [words(rng, 2) for _ in range(3)], "label": rng.randrange(3)}
        for _ in range(count)
    ]


def rows_written_by(model, count, seed=0):
    """Text that the model samples itself, so that no other model explains it better."""
    torch.manual_seed(seed)
    starts = torch.zeros(count, 1, dtype=torch.long)
    written = model.generate(
        starts,
        attention_mask=torch.ones_like(starts),
        do_sample=True,
        top_k=0,
        max_new_tokens=23,
        suppress_tokens=[0, 1],
    )
    return [{"text": text} for text in make_tokenizer().batch_decode(written[:, 1:])]


def choices_answered_by(model, count, seed=0):
    """Questions whose right answer is the letter that the model prefers."""
    rng, tokenizer, rows = random.Random(seed), make_tokenizer(), []
    for _ in range(count):
        text, options = words(rng, 4), rng.sample("abcdefgh", 4)
        logits = model(torch.tensor([tokenizer.encode(f"Q: {text}\nA:")])).logits[0, -1]
        label = logits[[tokenizer.encode(f" {option}")[0] for option in options]].argmax().item()
        rows.append({"text": text, "options": options, "label": label})
    return rows


def metrics(*names, aggregation="mean", higher_is_better=True):
    return [{"metric": name, "aggregation": aggregation, "higher_is_better": higher_is_better} for name in names]


QUESTION = {"doc_to_text": "Q: {{text}}\nA:"}
KINDS = {
    "multiple_choice": QUESTION
    | {"doc_to_choice": "options", "doc_to_target": "label", "metric_list": metrics("acc", "acc_norm")},
    "loglikelihood": QUESTION
    | {
        "doc_to_target": " {{options[label]}}",
        "metric_list": metrics("perplexity", aggregation="perplexity", higher_is_better=False),
    },
    "loglikelihood_rolling": {
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": metrics("byte_perplexity", aggregation="weighted_perplexity", higher_is_better=False),
    },
    "generate_until": QUESTION
    | {
        "doc_to_target": "{{options[label]}}",
        "generation_kwargs": {"until": ["\n", "gg"], "max_gen_toks": 8},
        "metric_list": metrics("exact_match"),
    },
}
_LOADER = """
import json, pathlib, datasets

def load(name, **_):
    splits = json.loads((pathlib.Path(__file__).parent / f"{name}.json").read_text())
    return {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
"""


def write_task(folder, name, kind, rows, train=None, functions="", **changes):
    """`functions` is YAML with !function tags, appended as it is."""
    tasks = folder / "tasks"
    tasks.mkdir(exist_ok=True)
    (tasks / "rows.py").write_text(_LOADER)
    (tasks / f"{name}.json").write_text(json.dumps({"test": rows} | ({"train": train} if train else {})))
    config = {"task": name, "output_type": kind, "test_split": "test", "dataset_kwargs": {"name": name}}
    config |= {"training_split": "train"} if train else {}
    text = yaml.safe_dump(config | KINDS[kind] | changes) + "custom_dataset: !function rows.load\n" + functions
    (tasks / f"{name}.yaml").write_text(text)


def write_recipe(folder, models, tasks, name="recipe", holdout=0.25, task_path="tasks", **keys):
    recipe = {"models": {model: f"./{model}" for model in models}}
    recipe |= {"base": "./base"} if (folder / "base").exists() else {}
    recipe |= {"fitness": {"task_path": task_path, "tasks": tasks, "holdout": holdout}} | keys
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path
