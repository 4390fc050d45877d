"""Sources as they are really published: QLoRA adapters, older configs, further templates, and encoders."""

import json
import random
import shutil

import pytest
import test_families
import tiny
import torch
import transformers
import yaml
from parts import engine_of, run_model, sources_of, write
from peft import LoraConfig, get_peft_model
from test_engine import assert_answers_as_stock, requests
from test_families import blend, edit_config, edit_weights, save_family, weights_in

from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.errors import InputError
from evomerge.merge.graph import MergeGraph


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
    cli("init", planted / "qlora", "--out", planted / "new.yaml")
    assert yaml.safe_load((planted / "new.yaml").read_text())["base"] == "./base"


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


TOKENS = torch.arange(2, 22)[None]


def test_fp8_is_dequantised_block_by_block_even_where_the_last_block_is_partial(planted, cli):
    expected, block = weights_in(planted / "a"), 20

    def quantise(tensors):
        for name in [name for name in tensors if "proj" in name]:
            rows, columns = tensors[name].shape
            scales = tensors[f"{name}_scale_inv"] = torch.rand(-(-rows // block), -(-columns // block)) / 100 + 0.01
            spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            expected[name] = tensors[name].float() * spread
        return tensors

    expected = {name: tensor.clone() for name, tensor in expected.items()}
    edit_weights(planted / "a", quantise)
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    edit_config(planted / "a", lambda config: config | {"quantization_config": settings})
    out = apply(cli, planted, "a")
    torch.testing.assert_close(tiny.load(out).state_dict(), expected, rtol=0, atol=0)


def test_mxfp4_is_dequantised_as_transformers_does_and_can_be_searched(tmp_path, monkeypatch):
    monkeypatch.setitem(test_families.TEXT, "intermediate_size", 64)
    load, asked = save_family("gpt-oss", tmp_path), requests(3)[0]

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return tensors

    edit_weights(tmp_path / "a", quantise)
    edit_config(tmp_path / "a", lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    settings = transformers.Mxfp4Config(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a", quantization_config=settings)
    copy = load(write(sources_of(tmp_path, "a"), tmp_path / "copy"))
    torch.testing.assert_close(copy.state_dict(), stock.float().state_dict(), rtol=0, atol=0)
    sources = sources_of(tmp_path, "base", "a", "b")
    responses = run_model(engine_of(sources), MergeGraph.of(sources, [blend(0.7)]).result, asked)
    assert_answers_as_stock(responses, load(write(sources, tmp_path / "out", blend(0.7))), asked)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_merge_with_single_ones(tmp_path, family):
    base, asked = tiny.make_model(family), requests(3)[0]
    a, b = (tiny.perturbed(base, 0.05, seed) for seed in (1, 2))
    for name, model in {"base": base, "a": a, "b": b}.items():
        tiny.save(model, tmp_path / name, save_original_format=name != "b")
    sources = sources_of(tmp_path, "base", "a", "b")
    out = tiny.load(write(sources, tmp_path / "out", blend(0.7)))
    for found, start, first, second in zip(*(each.parameters() for each in (out, base, a, b)), strict=True):
        torch.testing.assert_close(found, start + 0.7 * (first - start) + 0.4 * (second - start))
    assert_answers_as_stock(
        run_model(engine_of(sources), MergeGraph.of(sources, [blend(0.7)]).result, asked), out, asked
    )


EXPERT_PARAMETERS = {
    "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"],
    "alpha_pattern": {"down_proj": 3},
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", EXPERT_PARAMETERS),
        ("mixtral", {"target_parameters": ["experts.down_proj", "mlp.gate.weight"]}),
        ("gpt-oss", EXPERT_PARAMETERS),
        ("llama", {"trainable_token_indices": [7, 3]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [4]}}),
        ("qwen3", {"trainable_token_indices": [7, 3]}),
    ],
)
def test_adapters_on_experts_and_on_single_tokens_are_pefts(tmp_path, cli, family, settings):
    tiny.save(tiny.make_model(family), tmp_path / "base") if family in tiny.FAMILIES else save_family(family, tmp_path)
    settings = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)
    adapted = get_peft_model(tiny.load(tmp_path / "base"), settings).requires_grad_(False)
    for name, parameter in adapted.named_parameters():
        parameter += 0.3 * torch.randn_like(parameter) * ("trainable_tokens_delta" in name)
    adapted.save_pretrained(tmp_path / "lora")
    written = tiny.load(apply(cli, tmp_path, ["lora"]))
    torch.testing.assert_close(written(TOKENS).logits, adapted(TOKENS).logits, rtol=0, atol=2e-4)


def test_a_tokenizer_that_is_chosen_has_a_row_for_every_token(planted, cli):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<beyond>"], special_tokens=True)
    tokenizer.save_pretrained(planted / "a")
    out = apply(cli, planted, "ab", tokenizer_source=str(planted / "a"))
    rows = tiny.load(out).lm_head.weight
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == len(rows) == len(tokenizer)
    torch.testing.assert_close(rows[-1], rows[:-1].mean(0))


def test_a_conflict_of_rope_needs_a_base_model_to_settle_it(planted, cli):
    edit_config(planted / "b", lambda old: old | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    out = apply(cli, planted, "ab", base_model=str(planted / "b"))
    assert tiny.load(out).config.rope_parameters["rope_theta"] == 5e5
    (planted / "config.yml").write_text((planted / "config.yml").read_text().partition("\n")[2])
    assert "Set `base_model`" in cli("apply", planted / "config.yml", "--out", planted / "other", fails=True).err


def test_a_file_of_several_documents_gives_what_merging_them_in_turn_does(planted, cli):
    def linear(first, second):
        models = [
            {"model": first, "parameters": {"weight": [0.1, 0.9]}},
            {"model": second, "parameters": {"weight": 1}},
        ]
        return {"merge_method": "linear", "models": models}

    def stack(first, second):
        ranges = {first: [0, 3], second: [1, 3]}
        return {
            "merge_method": "passthrough",
            "slices": [{"sources": [{"model": m, "layer_range": r}]} for m, r in ranges.items()],
        }

    def documents(at):
        return {
            "one": linear("./a", "./b"),
            "two": stack(f"{at}one", "./base"),
            "three": stack("./b", "./a"),
            "last": linear(f"{at}two", f"{at}three"),
        }

    (planted / "all.yml").write_text(
        yaml.safe_dump_all([each | {"name": name} for name, each in documents("").items()]) + "---\n"
    )
    cli("apply", planted / "all.yml", "--out", planted / "all")
    for name, document in documents("./").items():
        (planted / "one.yml").write_text(yaml.safe_dump(document))
        cli("apply", planted / "one.yml", "--out", planted / name)
    torch.testing.assert_close(weights_in(planted / "all"), weights_in(planted / "last"), rtol=0, atol=0)


def test_alpaca_is_a_chat_template(planted, cli):
    tokenizer = transformers.AutoTokenizer.from_pretrained(apply(cli, planted, "ab", chat_template="alpaca"))
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why? "}]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert text == "Be brief.\n\n### Instruction:\nWhy?\n\n### Response:\n"


def test_sources_with_only_a_sentencepiece_model_are_searched(tmp_path, search):
    sentencepiece = pytest.importorskip("sentencepiece")
    rng = random.Random(0)
    lines, ids = iter([f"Q: {tiny.words(rng, 9)} A:" for _ in range(200)]), {"unk_id": 2, "bos_id": 0, "eos_id": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_prefix=str(tmp_path / "sp"),
        vocab_size=45,
        model_type="bpe",
        minloglevel=2,
        **ids,
    )
    for seed, name in enumerate("ab"):
        tiny.perturbed(tiny.make_model(), 0.05, seed).save_pretrained(tmp_path / name)
        shutil.copy(tmp_path / "sp.model", tmp_path / name / "tokenizer.model")
        (tmp_path / name / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tiny.write_task(tmp_path, "choice", "multiple_choice", tiny.random_rows(12))
    stage = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 2}
    run = search(tiny.write_recipe(tmp_path, "ab", ["choice"], stages=[stage]))
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (run.folder / "model", tmp_path / "a"))
    assert ours.encode("ab cd e") == theirs.encode("ab cd e") and len(ours) == 45


@pytest.mark.parametrize(("family", "like"), [("gpt2", "gpt2"), ("gpt_bigcode", "gpt2"), ("starcoder2", "llama")])
def test_only_conv1d_is_transposed_whatever_a_module_is_called(tmp_path, cli, monkeypatch, family, like):
    monkeypatch.setitem(tiny.FAMILIES, family, tiny.FAMILIES[like])
    base = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "base"))
    adapted = get_peft_model(base, LoraConfig(target_modules=["c_fc", "c_proj"], init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "lora")
    written = tiny.load(apply(cli, tmp_path, ["lora"]))
    torch.testing.assert_close(written(TOKENS).logits, adapted(TOKENS).logits, rtol=0, atol=1e-3)
