"""mergekit's files, against values worked out from its documented rules. scripts/mergekit_parity.py runs mergekit."""

import pytest
import tiny
import torch
import yaml
from transformers import AutoTokenizer

from evomerge.merge.methods import METHODS

UNTIDY = """\
models:
  - model: ./base   # no parameters needed
  - model: ./a
    parameters:
      weight:
        - filter: mlp
          value: [0, 1]
        - value: 3e-1
      density: 0.5
  - model: {model: {path: ./b}}
    parameters:
merge_method: task_arithmetic
base_model: ./base
parameters: {weight: 0.25, normalize: no, int8_mask: true}
dtype: bfloat16
author: my-merge
dtype: torch.float32
chat_template: chatml
"""


@pytest.fixture
def applied(planted, cli):
    def run(config, fails=False):
        (planted / "config.yml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        return cli("apply", planted / "config.yml", "--out", planted / "out", fails=fails).err

    return run


def test_an_untidy_config_with_filters_and_gradients(planted, applied):
    warnings = applied(UNTIDY)
    assert "Ignoring the key 'author'" in warnings and "no effect where they stand, as in mergekit: density" in warnings
    base, a, b, out = (tiny.load(planted / name).state_dict() for name in ("base", "a", "b", "out"))
    for name, start in base.items():
        weight = int(name.split(".")[2]) / 2 if "mlp" in name else 0.3
        torch.testing.assert_close(out[name], start + weight * (a[name] - start) + 0.25 * (b[name] - start))
    chat = AutoTokenizer.from_pretrained(planted / "out").apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def test_slices_restack_a_model_whose_layers_differ_and_the_saved_merge_rebuilds_it(planted, applied, cli):
    for seed, name in enumerate("ab"):
        tiny.save(tiny.make_model("gemma3_text", seed=seed, tie_word_embeddings=False), planted / name)
    twice = [{"model": "./a", "layer_range": [start, start + 2]} for start in (1, 0)]
    slices = [{"sources": twice}, {"sources": [{"model": "./b", "layer_range": [1, 3]}]}]
    applied({"merge_method": "linear", "parameters": {"weight": 1}, "slices": slices})
    a, b, out = (tiny.load(planted / name) for name in ("a", "b", "out"))
    ups = [[layer.mlp.up_proj.weight for layer in model.model.layers] for model in (a, b, out)]
    torch.testing.assert_close(ups[2], [(ups[0][1] + ups[0][0]) / 2, (ups[0][2] + ups[0][1]) / 2, *ups[1][1:]])
    assert out.config.layer_types == 2 * a.config.layer_types[1:]
    assert torch.equal(out.model.embed_tokens.weight, a.model.embed_tokens.weight)
    assert torch.equal(out.lm_head.weight, b.lm_head.weight)
    cli("apply", planted / "out", "--out", planted / "again", *(f"--source={n}={planted / n}" for n in "ab"))
    assert len({(planted / name / "model.safetensors").read_bytes() for name in ("out", "again")}) == 1


def test_mergekits_defaults_are_kept(planted, applied):
    own = {"weight": 2, "density": 0.3}
    applied({"merge_method": "della", "base_model": "./base", "models": [{"model": "./a", "parameters": own}]})
    base, a, out = (tiny.load(planted / name).model.layers[0].mlp.up_proj.weight for name in ("base", "a", "out"))
    torch.testing.assert_close((out - base).abs().sum(), (a - base).abs().sum())  # normalised, and rescaled by L1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"merge_method": "ram"}, "unknown method 'ram'"),
        ({"parameters": {}}, "'weight' is missing for"),
        ({"parameters": {"weight": "heavy"}}, "the parameter 'weight'"),
        ({"merge_method": "ties"}, "ties needs a 'base_model'"),
        ({"merge_method": "nuslerp"}, "exactly 2 models, not 1"),
        ({"chat_template": "exaone"}, "'exaone' is not supported"),
        ({"models": [{"model": {"model": "./a", "override_architecture": "X"}}]}, "'override_architecture'"),
        ({"models": [{"model": {"path": "./a", "override_architecture": "X"}}]}, "'override_architecture'"),
        ({"models": None, "modules": {"vision_tower": {"models": [{"model": "./a"}]}}}, "'vision_tower'"),
        ({"models": None, "slices": [{"sources": [{"model": "./a", "layer_range": [0, 9]}]}]}, "which has 3 layers"),
    ],
)
def test_what_cannot_be_honoured_is_named(planted, applied, changes, expected):
    config = {"merge_method": "linear", "models": [{"model": "./a"}], "parameters": {"weight": 1}}
    assert expected in applied(config | changes, fails=True) and not (planted / "out").exists()


@pytest.mark.parametrize("smooth", [False, True])
def test_a_mergekit_evolve_config_is_searched(planted, search, cli, smooth):
    genome = {"models": ["./base", "./a", "./b"], "base_model": "./base", "merge_method": "dare_ties"}
    genome |= {"layer_granularity": 2, "filters": ["mlp"], "smooth": smooth}
    task = {"name": "prose", "metric": "byte_perplexity,none", "weight": -1}
    config = {"genome": genome, "tasks": [task], "limit": 40, "apply_chat_template": False}
    (planted / "evolve.yml").write_text(yaml.safe_dump(config))
    run = search(planted / "evolve.yml", "--task-path", planted / "tasks")
    (stage,) = run.merge["stages"]
    assert stage["parameters"] == {"rescale": "l1", "normalize": True} and run.merge["output"]["dtype"] == "bfloat16"
    weights = stage["models"]["a"]["weight"]
    first, second, third = (weights[f"layers.{layer}.mlp.up_proj.weight"] for layer in range(3))
    assert second == pytest.approx((first + third) / 2 if smooth else first, abs=2e-5) and first != third
    assert weights["layers.0.mlp.down_proj.weight"] == first != weights["layers.0.self_attn.q_proj.weight"]
    (planted / "evolve.yml").write_text(yaml.safe_dump(config | {"random_init": True}))
    assert "'random_init' is not supported" in cli("check", planted / "evolve.yml", fails=True).err


@pytest.mark.parametrize("method", METHODS)
def test_every_method_can_be_searched_and_rebuilt(planted, search, cli, method):
    stage = {"name": "m", "space": "parameters", "method": method, "candidates": 6, "documents": 8}
    stage |= {"warm_start": 2} if METHODS[method].has_gradient else {}
    run = search(tiny.write_recipe(planted, "b" if method == "passthrough" else "ab", ["prose"], stages=[stage]))
    has_genes = any(parameter.gene for parameter in METHODS[method].parameters.values())
    assert len({line["fitness"] for line in run.history}) >= 3 if has_genes else not run.history
    assert len(run.result["stages"][0]["finalists"]) > 1
    cli("apply", run.folder, "--out", planted / "again")
    assert (planted / "again" / "model.safetensors").read_bytes() == run.weights
