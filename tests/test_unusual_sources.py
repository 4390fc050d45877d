"""Sources as they are really published: QLoRA adapters, older configs, further templates, and encoders."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
import yaml
from parts import sources_of, write
from peft import LoraConfig, get_peft_model
from test_families import edit_config

from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.errors import InputError


def apply(cli, folder, models, **keys):
    config = {"merge_method": "linear", "models": [{"model": str(folder / name)} for name in models]}
    (folder / "config.yml").write_text(yaml.safe_dump(config | {"parameters": {"weight": 1}} | keys))
    cli("apply", folder / "config.yml", "--out", folder / "out")
    return folder / "out"


def test_a_qlora_adapter_goes_on_the_unquantised_base(planted, cli):
    quantised = shutil.copytree(planted / "base", planted / "base-unsloth-bnb-4bit")
    edit_config(quantised, lambda config: config | {"quantization_config": {"quant_method": "bitsandbytes"}})
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny.load(planted / "base"), settings)
    adapted.peft_config["default"].base_model_name_or_path = str(quantised)
    adapted.save_pretrained(planted / "qlora")
    written, tokens = tiny.load(apply(cli, planted, ["qlora"])), torch.arange(2, 22)[None]
    torch.testing.assert_close(written(tokens).logits, adapted(tokens).logits, rtol=0, atol=1e-4)


@pytest.fixture
def hub(planted, monkeypatch):
    """Serves the planted folders, notes what is asked for, and fails where `failures` says."""
    asked, failures = [], {}

    def download(repository, allow_patterns, **_):
        asked.extend(allow_patterns)
        for pattern in failures.keys() & set(allow_patterns):
            raise failures[pattern]
        return str(planted / repository.split("/")[1])

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return asked, failures


def test_a_quantised_model_is_refused_before_its_weights_are_fetched(planted, hub):
    edit_config(planted / "a", lambda config: config | {"quantization_config": {"quant_method": "gptq"}})
    with pytest.raises(InputError, match="is quantised"):
        open_sources({"a": Location(hub="someone/a")})
    assert not any("safetensors" in pattern for pattern in hub[0])


def test_a_model_needs_no_card_and_a_cut_download_is_named(hub):
    hub[1]["README.md"] = FileNotFoundError("not in the cache")
    assert open_sources({"a": Location(hub="someone/a")})["a"].depth == 3
    hub[1]["model.safetensors*"] = RuntimeError("peer closed connection")
    with pytest.raises(InputError, match=r"download of someone/a failed \(.*peer closed"):
        open_sources({"a": Location(hub="someone/a")})


@pytest.mark.parametrize(
    ("override", "theta"), [({"max_position_embeddings": 128}, 1e6), ({"rope_parameters": {"rope_theta": 5e5}}, 5e5)]
)
def test_a_config_of_transformers_4_keeps_its_rope_theta(planted, override, theta):
    edit_config(
        planted / "a", lambda old: {k: v for k, v in old.items() if k != "rope_parameters"} | {"rope_theta": 1e6}
    )
    out = write(sources_of(planted, "a", config=override), planted / "out")
    assert json.loads((out / "config.json").read_text())["rope_theta"] == theta
    assert tiny.load(out).config.rope_parameters["rope_theta"] == theta


def test_named_chat_templates_and_tekken_are_kept(planted, cli):
    tokenizer, templates = tiny.make_tokenizer(), {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(planted / "a")
    (planted / "a" / "tekken.json").write_text("{}")
    out = apply(cli, planted, "ab")
    (out / "tekken.json").unlink()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == templates


def test_the_end_of_a_turn_stops_generation(planted, cli):
    tiny.save_with_tokens(tiny.load(planted / "a"), planted / "chat", ["<|im_start|>", "<|im_end|>"])
    out = apply(cli, planted, ["b", "chat"], tokenizer_source="union", chat_template="chatml")
    end = transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<|im_end|>")
    assert tiny.load(out).generation_config.eos_token_id == [1, end]


@pytest.mark.parametrize("kind", ["LlamaModel", "LlamaForSequenceClassification"])
def test_a_model_that_writes_no_text_is_applied_whole_and_not_searched(planted, cli, kind):
    model = getattr(transformers, kind)(tiny.make_model(tie_word_embeddings=True).config).requires_grad_(False)
    for seed, name in enumerate(["first", "second"]):
        tiny.save(tiny.perturbed(model, 0.1, seed), planted / name)
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (planted / "first" / "1_Pooling").mkdir()
    for name, content in {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": "mean"}}.items():
        (planted / "first" / name).write_text(json.dumps(content))
    out = apply(cli, planted, ["first", "second"])
    assert (out / "1_Pooling" / "config.json").exists() and (out / "modules.json").exists()
    assert "text-generation" not in (out / "README.md").read_text()
    assert "`evomerge apply`" in cli("check", tiny.write_recipe(planted, ["second"], ["choice"]), fails=True).err
    (planted / "first" / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(InputError, match="module Dense"):
        sources_of(planted, "first")


def test_a_mergekit_moe_file_is_refused_by_name(tmp_path, cli):
    (tmp_path / "moe.yml").write_text(yaml.safe_dump({"base_model": "a", "experts": [{"source_model": "b"}]}))
    assert "mergekit-moe" in cli("apply", tmp_path / "moe.yml", "--out", tmp_path / "out", fails=True).err
