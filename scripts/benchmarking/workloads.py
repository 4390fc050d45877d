"""Random-weight models, and generated tasks with the shapes of common work."""

import json
import random
from collections import Counter

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

# hidden, intermediate, layers, heads, key-value heads
SIZES = {
    "tiny": (64, 128, 2, 4, 2),
    "135m": (576, 1536, 30, 9, 3),
    "1b": (2048, 5632, 22, 32, 4),
    "7b": (4096, 14336, 32, 32, 8),
}
# Current families, each in the proportions of its smallest release, at about 135M parameters with 49,152 tokens.
_SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
FAMILIES = {
    "qwen3_5_text": dict(zip(_SHAPE, (512, 1792, 24, 4, 1), strict=True))
    | {"linear_num_key_heads": 6, "linear_num_value_heads": 6, "tie_word_embeddings": True},
    "gemma4_text": dict(zip(_SHAPE, (512, 2048, 15, 4, 1), strict=True))
    | {"hidden_size_per_layer_input": 48, "num_kv_shared_layers": 6, "head_dim": 128, "global_head_dim": 256},
    "gpt_oss": dict(zip(_SHAPE, (384, 384, 12, 8, 1), strict=True)) | {"num_local_experts": 16},
}
SOURCES = ("first", "second", "third")
_LOADER = """import pathlib, json, datasets

def load(name, **_):
    rows = json.loads((pathlib.Path(__file__).parent / f"{name}.json").read_text())
    return {"test": datasets.Dataset.from_list(rows[16:]), "train": datasets.Dataset.from_list(rows[:16])}
"""


def write_models(size, family, tokenizer, folders, device):
    """A base and three sources, dealt out over the folders. Those already there are kept."""
    paths = {
        name: folders[index % len(folders)] / f"{family or size}-{name}"
        for index, name in enumerate(("base", *SOURCES))
    }
    if all((path / "tokenizer.json").exists() for path in paths.values()):
        return paths
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    shape = (
        FAMILIES[family] if family else dict(zip(_SHAPE, SIZES[size], strict=True)) | {"max_position_embeddings": 4096}
    )
    ids |= {"vocab_size_per_layer_input": len(tokenizer)} if "hidden_size_per_layer_input" in shape else {}
    config = AutoConfig.for_model(family or "llama", **shape, **ids)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for path in paths.values():
        model.save_pretrained(path, max_shard_size="5GB")
        tokenizer.save_pretrained(path)
        for parameter in model.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)
    return paths


def write_tasks(folder, tokenizer, scale):
    """One task for each kind of work. `scale` multiplies the numbers of documents."""
    rng, pieces = random.Random(0), tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha() and piece.isascii()]

    def text(least, most):
        return "".join(rng.choices(words, k=rng.randint(least, most)))

    # A random model ends an answer when it happens on this string, about once in 400 tokens.
    triples = Counter(triple for piece in pieces for triple in {piece[i : i + 3] for i in range(len(piece) - 2)})
    rare = min(sorted(filter(str.isalpha, triples)), key=lambda triple: abs(triples[triple] - len(pieces) / 400))
    ask = {"doc_to_text": "Message:{{text}}\nAnswer:", "doc_to_target": "label"}
    choose = ask | {"output_type": "multiple_choice", "metric_list": _metric("acc")}
    write = ask | {"output_type": "generate_until", "doc_to_target": "{{label}}", "metric_list": _metric("exact_match")}
    sampled = {
        "until": [rare],
        "max_gen_toks": int(min(4000, 64 + 4000 * scale)),
        "do_sample": True,
        "temperature": 1.0,
        "top_k": 0,
    }
    shots = {"num_fewshot": 16, "fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
    perplexity = _metric("word_perplexity", "weighted_perplexity", False)
    tasks = {
        "choice": (400, (4, 18), choose | {"doc_to_choice": [text(1, 2).strip() for _ in range(9)]}),
        "few_shot": (100, (30, 90), choose | shots | {"doc_to_choice": list("ABCD")}),
        "perplexity": (
            16,
            (1000, 3000),
            {
                "output_type": "loglikelihood_rolling",
                "doc_to_text": "",
                "doc_to_target": "text",
                "metric_list": perplexity,
            },
        ),
        "generation": (250, (40, 96), write | {"generation_kwargs": {"until": ["Message:"], "max_gen_toks": 256}}),
        "long_generation": (1000, (20, 60), write | {"generation_kwargs": sampled}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.py").write_text(_LOADER)
    for name in SOURCES:  # prompts for each to teach
        lines = (json.dumps({"text": text(20, 60)}) + "\n" for _ in range(max(10, round(500 * scale))))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    for name, (count, lengths, config) in tasks.items():
        rows = [{"text": text(*lengths), "label": rng.randrange(4)} for _ in range(16 + max(1, round(count * scale)))]
        (folder / f"{name}.json").write_text(json.dumps(rows))
        config = {"task": name, "test_split": "test", "dataset_kwargs": {"name": name}} | config
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config) + "custom_dataset: !function rows.load\n")


def _metric(name, aggregation="mean", higher_is_better=True):
    return [{"metric": name, "aggregation": aggregation, "higher_is_better": higher_is_better}]
