"""`apply --adapter`, read back by PEFT."""

import json

import pytest
import tiny
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model

import evomerge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(2, 30)[None]


def write_merge(folder, method, weights, **keys):
    merge = {
        "format": 1,
        "sources": {name: {"path": name} for name in ("base", *weights)},
        "base": "base",
        "stages": [{"name": "m", "space": "parameters", "method": method, "base": "base"} | keys],
        "output": {"like": "base"},
    }
    merge["stages"][0].setdefault("models", {name: {"weight": weight} for name, weight in weights.items()})
    (folder / "merge.yaml").write_text(yaml.safe_dump(merge, sort_keys=False))
    return folder / "merge.yaml"


def write_adapters(folder, family, first, second):
    tiny.save(tiny.make_model(family), folder / "base")
    for name, settings in {"a": {"r": 2} | first, "b": {"r": 5, "use_rslora": True} | second}.items():
        config = LoraConfig(init_lora_weights=False, lora_alpha=3, **settings)
        get_peft_model(tiny.load(folder / "base"), config).save_pretrained(folder / name)


def with_adapter(folder):
    return PeftModel.from_pretrained(tiny.load(folder / "base"), folder / "adapter")


@pytest.mark.parametrize("method", ["task_arithmetic", "linear"])
@pytest.mark.parametrize(
    ("family", "first", "second"),
    [("llama", ["q_proj", "up_proj"], ["q_proj"]), ("gpt2", ["c_attn"], ["c_attn", "c_fc"])],
)
def test_a_linear_merge_of_adapters_is_exact(tmp_path, cli, method, family, first, second):
    write_adapters(tmp_path, family, {"target_modules": first}, {"target_modules": second})
    merge = write_merge(tmp_path, method, {"a": 0.8, "b": -0.3})
    assert "exact" in cli("apply", merge, "--out", tmp_path / "adapter", "--adapter").out
    whole = tiny.load(evomerge.apply(merge, tmp_path / "whole").folder)
    torch.testing.assert_close(with_adapter(tmp_path)(TOKENS).logits, whole(TOKENS).logits, rtol=0, atol=1e-4)
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert {config["r"], *config["rank_pattern"].values()} == {7, 2 if family == "llama" else 5}


@pytest.mark.parametrize("method", ["task_arithmetic", "ties"])
def test_the_error_shown_is_the_real_one_and_near_the_least_possible(tmp_path, method):
    write_adapters(tmp_path, "llama", {"target_modules": ["q_proj"]}, {"target_modules": ["q_proj"]})
    merge = write_merge(tmp_path, method, {"a": 1, "b": 1})
    applied = evomerge.apply(merge, tmp_path / "adapter", adapter=True, rank=3, max_error=1)
    base, whole = tiny.load(tmp_path / "base"), tiny.load(evomerge.apply(merge, tmp_path / "whole").folder)
    start, wanted, found = (
        torch.stack([layer.self_attn.q_proj.weight for layer in model.model.layers])
        for model in (base, whole, with_adapter(tmp_path).merge_and_unload())
    )
    sizes = torch.linalg.svdvals(wanted - start)
    assert applied.error == pytest.approx(float((found - wanted).norm() / (wanted - start).norm()), rel=1e-3)
    assert applied.error == pytest.approx(float(sizes[:, 3:].norm() / sizes.norm()), rel=1e-2)


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "gpt2"])
def test_full_fine_tunes_at_full_rank_lose_nothing(tmp_path, family):
    base = tiny.make_model(family)
    for name, model in {"base": base, "a": tiny.perturbed(base, 0.05, 1), "b": tiny.perturbed(base, 0.05, 2)}.items():
        tiny.save(model, tmp_path / name)
    merge = write_merge(tmp_path, "dare_ties", {"a": 0.6, "b": 0.5})
    assert evomerge.apply(merge, tmp_path / "adapter", adapter=True, rank=64).error < 1e-5
    whole = tiny.load(evomerge.apply(merge, tmp_path / "whole").folder)
    torch.testing.assert_close(with_adapter(tmp_path)(TOKENS).logits, whole(TOKENS).logits, rtol=0, atol=1e-4)


def test_a_new_path_is_no_adapter(planted, cli):
    merge = write_merge(planted, "task_arithmetic", {"a": 1}, layers={"a": [0, 2], "base": [0, 2]})
    assert "other layers" in cli("apply", merge, "--out", planted / "x", "--adapter", fails=True).err
    assert not (planted / "x").exists()
