"""Gives the same configs to `evomerge apply` and to mergekit, and compares the tensors. Needs ".[benchmark]"."""

import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import tiny
import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import run_merge
from mergekit.options import MergeOptions
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

import evomerge

TOLERANCE = 1e-5
SPREAD_TOLERANCE = 0.01  # for a random method's statistics, each taken over more than a million entries
BY_LAYER = [
    {"filter": "self_attn", "value": [0, 0.5, 0.3, 0.7, 1]},
    {"filter": "mlp", "value": [1, 0.2]},
    {"value": 0.4},
]
DENSITY = [{"filter": "layers.2.", "value": 0.29}, {"value": [0.9, 0.35, 0.6]}]


def models(*names, **parameters):
    """Each parameter is a list with an entry for each model."""
    own = [{key: values[place] for key, values in parameters.items()} for place in range(len(names))]
    return {"models": [{"model": name, "parameters": each} for name, each in zip(names, own, strict=True)]}


def part(*sources, **keys):
    return {
        "sources": [{"model": name, "layer_range": [a, b], "parameters": own} for name, a, b, own in sources]
    } | keys


def config(method, inputs, base="base", keys=None, **parameters):
    return (
        {"merge_method": method, "base_model": base, "parameters": parameters, "dtype": "float32"}
        | inputs
        | (keys or {})
    )


WEIGHTED = models("a", "b", "c", weight=[BY_LAYER, [0.3, 0.9], -0.2])
TRIMMED = models(
    "a", "b", "c", weight=[BY_LAYER, [0.3, 0.9], 0.5], density=[DENSITY, 0.53, 1], gamma=[0.05, [0, 0.6], 0.1]
)
PAIR = models("a", "b", weight=[[0.2, 0.9], 0.5])
GROWN = models("a", "grown", "renamed", weight=[0.5, 0.3, 0.4])
TOKENS = {"<x>": {"source": "grown", "force": True}, "<z>": {"source": {"kind": "zero"}}}
TOKENS["<w>"] = {"source": {"kind": "model_token", "model": "a", "token": "Q"}}
EXACT = {
    "linear": config("linear", models("a", "b", "base", weight=[BY_LAYER, [0.3, 0.9], 0.2])),
    "linear, not normalised": config("linear", WEIGHTED, None, normalize=False),
    "task_arithmetic": config("task_arithmetic", WEIGHTED, **{"lambda": [0.5, 1.5]}),
    "task_arithmetic, base+lora": config("task_arithmetic", models("base+lora", "b", weight=[0.7, 0.4])),
    "ties": config("ties", TRIMMED, int8_mask=True),
    "ties, rescaled": config("ties", TRIMMED, rescale=True, normalize=0.0),
    "dare_ties at density 1": config("dare_ties", WEIGHTED),
    "breadcrumbs": config("breadcrumbs", TRIMMED),
    "breadcrumbs_ties": config("breadcrumbs_ties", TRIMMED, normalize=True),
    "sce": config("sce", models("a", "b", "c"), select_topk=[0.15, 0.7, 1]),
    "sce, small changes": config("sce", models("near", "nearer"), select_topk=0.5),
    "slerp": config("slerp", models("a"), t=BY_LAYER),
    "slerp, nearly parallel": config("slerp", models("near"), t=0.3),
    "slerp, GPT-2": config(
        "slerp", models("gpt2-b"), "gpt2-a", t=[{"filter": "attn", "value": [0.1, 0.8]}, {"value": 0.5}]
    ),
    "nuslerp": config("nuslerp", PAIR, None),
    "nuslerp, on a base": config("nuslerp", PAIR),
    "nuslerp, not flattened": config("nuslerp", PAIR, nuslerp_flatten=False),
    "nuslerp, row-wise": config("nuslerp", PAIR, None, nuslerp_flatten=False, nuslerp_row_wise=True),
    "multislerp": config("multislerp", TRIMMED, None),
    "multislerp, on a base": config("multislerp", TRIMMED, normalize_weights=False),
    "karcher": config("karcher", models("a", "b", "c"), None),
    "karcher, one step": config("karcher", models("a", "b"), max_iter=1),
    "model_stock": config("model_stock", models("a", "b", "c")),
    "model_stock, filter-wise": config("model_stock", models("a", "b", "c"), filter_wise=True),
    "nearswap": config("nearswap", models("a"), t=[0.001, 0.05]),
    "arcee_fusion": config("arcee_fusion", models("b"), "a"),
    "passthrough": config(
        "passthrough",
        {
            "slices": [
                part(("a", 0, 3, {})),
                part(("b", 1, 4, {"scale": [{"filter": "o_proj", "value": [0, 0.5]}]})),
                part(("c", 4, 5, {})),
            ]
        },
        None,
    ),
    "slerp, slices with offsets": config(
        "slerp",
        {
            "slices": [
                part(("base", 0, 3, {}), ("a", 2, 5, {})),
                part(("c", 1, 5, {}), ("b", 0, 4, {}), base_model="b", parameters={"t": 0.8}),
            ]
        },
        t=BY_LAYER,
    ),
    "ties, a module's slices": config(
        "ties",
        {
            "modules": {
                "default": {
                    "parameters": {"weight": 0.6},
                    "slices": [
                        part(("base", 0, 2, {}), ("a", 1, 3, {"density": DENSITY}), ("b", 0, 2, {"weight": BY_LAYER})),
                        part(("base", 2, 3, {}), ("c", 2, 3, {"weight": [0.2, 0.7]})),
                    ],
                }
            }
        },
        density=0.7,
    ),
    "tied meets untied": config("linear", models("a", "tied", weight=[0.5, 0.3]), None),
    "tokenizer: union": config("task_arithmetic", GROWN, keys={"tokenizer_source": "union"}),
    "tokenizer: base": config("ties", GROWN, keys={"tokenizer_source": "base"}),
    "tokenizer: a model's": config(
        "linear", GROWN, None, keys={"tokenizer": {"source": "grown", "pad_to_multiple_of": 32}}
    ),
    "tokenizer: tokens": config("task_arithmetic", GROWN, keys={"tokenizer": {"source": "union", "tokens": TOKENS}}),
}
DROPPED = models("wide-a", "wide-b", weight=[0.6, 0.5], density=[0.35, [0.4, 0.7]], epsilon=[0.3, 0.1])
RANDOM = {method: config(method, DROPPED, "wide") for method in ("dare_linear", "dare_ties", "della_linear", "della")}


def write_models():
    base = tiny.make_model(layers=5)
    common, wide = tiny.perturbed(base, 0.03, 9), tiny.make_model(hidden_size=256, intermediate_size=512)
    made = {"base": base, "wide": wide, "tied": tiny.make_model(layers=5, seed=4, tie_word_embeddings=True)}
    made |= {name: tiny.perturbed(common, 0.02 * seed, seed) for seed, name in enumerate("abc", 1)}
    made |= {name: tiny.perturbed(base, 1e-4 * seed, seed) for seed, name in enumerate(["nearer", "near"], 1)}
    made |= {f"wide-{name}": tiny.perturbed(wide, 0.02 * seed, seed) for seed, name in enumerate("ab", 1)}
    made |= {f"gpt2-{name}": tiny.make_model("gpt2", seed=seed) for seed, name in enumerate("ab")}
    for name, model in made.items():
        tiny.save(model, Path(name))
    tiny.save_with_tokens(made["b"], Path("grown"), ["<x>", "<y>"], padding=5)
    tiny.save_with_tokens(made["c"], Path("renamed"), ["<y>"])
    get_peft_model(tiny.load("base"), LoraConfig(r=4, init_lora_weights=False)).save_pretrained("lora")


def both(name, settings):
    """Our tensors and theirs."""
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    evomerge.apply(folder / "config.yaml", folder / "ours", device="cpu", quiet=True)
    options = MergeOptions(
        quiet=True, random_seed=0, lora_merge_cache="cache", write_model_card=False, clone_tensors=True
    )
    run_merge(MergeConfiguration.model_validate(settings), str(folder / "theirs"), options)
    ours, theirs = tensors(folder / "ours"), tensors(folder / "theirs")
    assert {key: t.shape for key, t in ours.items()} == {key: t.shape for key, t in theirs.items()}, name
    return ours, theirs


def tensors(folder):
    """With rows in the order of their tokens' spelling, because mergekit numbers a union's new tokens arbitrarily."""
    found = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    ids = [index for _, index in sorted(AutoTokenizer.from_pretrained(folder).get_vocab().items())]
    by_token = [name for name in found if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    return found | {name: torch.cat([found[name][ids], found[name][len(ids) :]]) for name in by_token}


def statistics(merged):
    """By fifths of a task vector's magnitude: the share left unchanged, and the size and slope of the change."""
    names = [name for name in sorted(merged) if merged[name].dim() == 2]
    base, first, result = (
        torch.cat([t[n].ravel() for n in names]) for t in (tensors(Path("wide")), tensors(Path("wide-a")), merged)
    )
    vector, change = first - base, result - base
    scale, figures = change.std(), []
    for fifth in vector.abs().argsort().chunk(5):
        own = change[fifth]
        figures += [
            (own == 0).float().mean(),
            own.abs().mean() / vector.std(),
            (own * vector[fifth].sign()).mean() / scale,
        ]
    return torch.stack(figures)


def main():
    logging.disable(logging.WARNING)
    write_models()
    print("| config | largest difference | allowed |\n| --- | --- | --- |")
    failures = 0
    for name, settings in (EXACT | RANDOM).items():
        ours, theirs = both(name, settings)
        if name in RANDOM:
            gap, allowed = (statistics(ours) - statistics(theirs)).abs().max(), SPREAD_TOLERANCE
        else:
            gap, allowed = torch.stack([(ours[key] - theirs[key]).abs().max() for key in ours]).max(), TOLERANCE
        failures += not gap <= allowed
        label, note = name + ", in distribution" * (name in RANDOM), "" if gap <= allowed else " FAILED"
        print(f"| {label} | {gap:.1e} | {allowed:.0e}{note} |", flush=True)
    return bool(failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(main())
