"""Current families, as tiny random models, against stock transformers."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from parts import blend_of, engine_of, is_native, run_model, sources_of, take_fallbacks, write
from safetensors.torch import load_file, save_file
from test_engine import GREEDY, assert_answers_as_stock, mixed_requests, requests, stock_likelihood
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from evomerge.checkpoint.restacking import check_movable
from evomerge.engine.hf import scoring
from evomerge.engine.hf.batching import padded
from evomerge.engine.hf.loading import load_hf_model
from evomerge.engine.native.cuda_graphs import WITHOUT_GRAPHS
from evomerge.engine.requests import GenerateRequest, GradientRequest, LoglikelihoodRequest
from evomerge.errors import InputError
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Hop, LayerPath

VOCABULARY = len(tiny.make_tokenizer())
TEXT = tiny.SIZES | {"head_dim": 8, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def alternating(kind):
    return {"layer_types": [kind, "full_attention"] * 2}


def mrope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]} | more}


LINEAR = alternating("linear_attention") | {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GEMMA = alternating("sliding_attention") | {"sliding_window": 6, "global_head_dim": 16}
GEMMA |= {"vocab_size_per_layer_input": VOCABULARY}
TOWER = {"depth": 5, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
MAMBA |= {"layer_types": ["mamba", "attention"] * 2}
# By name: the model type, the language model's settings, and the tower's.
FAMILIES = {
    "Qwen3.5": ("qwen3_5", LINEAR | mrope(partial_rotary_factor=0.25), TOWER),
    "Qwen3-Next": ("qwen3_next", LINEAR | EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 8}, None),
    "Qwen2.5-VL": ("qwen2_5_vl", mrope(), TOWER | {"fullatt_block_indexes": [1]}),
    "Qwen3-VL": ("qwen3_vl", mrope(), TOWER | {"deepstack_visual_indexes": [0]}),
    "Gemma 4": ("gemma4_text", GEMMA | {"hidden_size_per_layer_input": 0}, None),
    "Gemma 4 E2B": ("gemma4_text", GEMMA | {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 2}, None),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6}, None),
    "LFM2": ("lfm2", alternating("conv"), None),
    "Granite 4": ("granitemoehybrid", MAMBA | {"num_local_experts": 3}, None),
    "GLM-4-MoE": ("glm4_moe", ROUTED | {"num_nextn_predict_layers": 1}, None),
    "DeepSeek-V3": (
        "deepseek_v3",
        ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
        | dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
        None,
    ),
}  # fmt: skip
NATIVE = ("Gemma 4", "gpt-oss", "GLM-4-MoE", "DeepSeek-V3")
IMMOVABLE = ("Gemma 4 E2B", "GLM-4-MoE", "DeepSeek-V3")


def save_family(family, folder):
    """Saves a base and two fine-tunes, and returns a function that loads such a model."""
    model_type, text, tower = FAMILIES[family]
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    auto = AutoModelForImageTextToText if tower else AutoModelForCausalLM
    settings = {"text_config": TEXT | text, "vision_config": tower} if tower else TEXT | text
    torch.manual_seed(0)
    base = tiny.perturbed(auto.from_config(AutoConfig.for_model(model_type, **settings)).requires_grad_(False), 0.1, 0)
    tiny.save(base, folder / "base")
    for seed, name in enumerate("ab", 1):
        tiny.save(tiny.perturbed(base, 0.03, seed, only="language_model" if tower else ""), folder / name)

    def load(path):
        model, report = auto.from_pretrained(path, attn_implementation="eager", output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
        return model.requires_grad_(False)

    return load


def blend(a, b=0.4):
    return blend_of("task_arithmetic", {"a": a, "b": b})


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in change(weights_in(folder)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, change):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_is_exact_and_a_path_is_exact_or_refused(tmp_path, family):
    load, tokens = save_family(family, tmp_path), torch.arange(2, 22)[None]
    sources = sources_of(tmp_path, "b", "a")
    copy = load(write(sources, tmp_path / "copy"))
    assert torch.equal(copy(tokens).logits, load(tmp_path / "a")(tokens).logits)
    path = LayerPath(name="path", ends="a", path=[*map(Hop, "aabab", (0, 1, 1, 2, 3))])
    if family in IMMOVABLE:
        with pytest.raises(InputError, match="cannot be reordered"):
            write(sources, tmp_path / "path", path)
    else:
        written, asked = load(write(sources, tmp_path / "path", path)), requests(4)[0]
        assert written.config.get_text_config().num_hidden_layers == 5
        assert_answers_as_stock(
            run_model(engine_of(sources), MergeGraph.of(sources, [path]).result, asked), written, asked
        )


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("diffllama", {}, "self_attn depends on its place"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}, "depends on its place"),
    ],
)
def test_layers_that_depend_on_their_place_are_not_moved(model_type, settings, cause):
    with pytest.raises(InputError, match=cause):
        check_movable(json.loads(AutoConfig.for_model(model_type, **TEXT | settings).to_json_string()))


def test_a_path_whose_last_layer_transformers_would_change_is_refused(tmp_path):
    save_family("Gemma 4", tmp_path)
    path = LayerPath(name="path", ends="a", path=[Hop("a", layer) for layer in range(3)])
    with pytest.raises(InputError, match="cannot have the layer_types"):
        write(sources_of(tmp_path, "a"), tmp_path / "out", path)


def check_blends_and_gradient(folder, family):
    load, asked = save_family(family, folder), mixed_requests(2)
    sources = sources_of(folder, "base", "a", "b")
    graph, engine = MergeGraph.of(sources), engine_of(sources)
    assert is_native(engine) == (family in NATIVE)
    stages = [blend(0.2), blend(0.9)]
    *outputs, unchanged = engine.run([*map(graph.resolve, stages), sources.models["a"]], [asked])
    assert_answers_as_stock(outputs[1].responses, load(write(sources, folder / "out", stages[1])), asked)
    assert_answers_as_stock(unchanged.responses, load(folder / "a"), asked)

    likelihoods = requests(2)[0]
    request = GradientRequest(likelihoods, lambda sums: (sums.sum(), np.ones(2)))
    gradient = engine.gradient(graph.resolve(blend(0.5)), request)
    (base, a, b), weight = (load(folder / name) for name in ("base", "a", "b")), torch.tensor(0.5, requires_grad=True)
    merged = {
        name: start + weight * (a.get_parameter(name) - start) + 0.4 * (b.get_parameter(name) - start)
        for name, start in base.named_parameters()
    }
    sum(stock_likelihood(partial(torch.func.functional_call, base, merged), each) for each in likelihoods).backward()
    assert sum(gradient.weights.values())[0] == pytest.approx(weight.grad.item(), rel=2e-3, abs=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_blends_score_as_written_and_have_gradients(tmp_path, family):
    check_blends_and_gradient(tmp_path, family)


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 4", "Gemma 4 E2B", "gpt-oss", "DeepSeek-V3"])
def test_on_a_gpu(tmp_path, gpu, family):
    check_blends_and_gradient(tmp_path, family)
    assert set(take_fallbacks()) <= {WITHOUT_GRAPHS}  # routing among experts waits for the GPU


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in NATIVE])
@pytest.mark.usefixtures("each_device")
def test_choices_and_examples_share_their_prefixes_on_the_transformers_backend(tmp_path, monkeypatch, family):
    load, rng, tokens = save_family(family, tmp_path), random.Random(0), []

    def draw(least, most):
        return tuple(rng.choices(range(2, 40), k=rng.randint(least, most)))

    contexts = [opening + draw(12, 15) for opening in ((), draw(70, 70)) for _ in range(4)]
    choices = [draw(1, 4) for _ in range(5)]
    asked = [LoglikelihoodRequest(context + choice, len(choice)) for context in contexts for choice in choices]
    sources = sources_of(tmp_path, "a")
    engine = engine_of(sources, chunk_tokens=512)
    assert_answers_as_stock(run_model(engine, sources.models["a"], asked), load(tmp_path / "a"), asked)
    monkeypatch.setattr(scoring, "padded", lambda rows, *rest: tokens.extend(map(len, rows)) or padded(rows, *rest))
    run_model(engine, sources.models["a"], asked)
    assert sum(tokens) < sum(request.length for request in asked) / 4


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3-VL", "Gemma 4 E2B", "Granite 4"])
def test_a_search_has_its_warm_start(tmp_path, search, family):
    load = save_family(family, tmp_path)
    tiny.write_task(tmp_path, "choice", "multiple_choice", tiny.random_rows(24))
    stage = {"name": "blend", "space": "parameters", "warm_start": 2, "candidates": 2, "screening": False}
    run = search(tiny.write_recipe(tmp_path, "ab", ["choice"], stages=[stage]))
    assert len((run.folder / "warm_start.jsonl").read_text().splitlines()) == 2 and load(run.folder / "model")


@pytest.mark.parametrize(
    ("family", "name"), [("Qwen3.5", "mtp.fc.weight"), ("GLM-4-MoE", "model.layers.4.eh_proj.weight")]
)
def test_a_prediction_head_that_only_the_base_has_is_kept(tmp_path, family, name):
    load, head, asked = save_family(family, tmp_path), torch.randn(32, 64), requests(3)[0]
    edit_weights(tmp_path / "base", lambda tensors: tensors | {name: head})
    sources = sources_of(tmp_path, "a", "b", "base")
    out = write(sources, tmp_path / "out", blend(0.7))
    assert torch.equal(weights_in(out)[name], head)
    responses = run_model(engine_of(sources), MergeGraph.of(sources, [blend(0.7)]).result, asked)
    assert_answers_as_stock(responses, load(out), asked)


@pytest.mark.parametrize("changes_weights", [False, True])
def test_the_resident_model_is_loaded_once_unless_loading_changes_weights(planted, monkeypatch, changes_weights):
    loads = []

    def load(*arguments, **placement):
        loads.append(model := load_hf_model(*arguments, **placement))
        model.lm_head.weight.data[1] *= not changes_weights
        return model

    monkeypatch.setattr("evomerge.engine.engine.start_native_backend", lambda *_: None)
    monkeypatch.setattr("evomerge.engine.hf.resident_model.load_hf_model", load)
    sources = sources_of(planted, "base", "a", "b")
    models = [MergeGraph.of(sources, [blend(weight)]).result for weight in (0.2, 0.9, 0.2)]
    first, second, third = (output.responses for output in engine_of(sources).run(models, [requests(3)[0]]))
    assert first == third != second and len(loads) == (4 if changes_weights else 1)  # one is a trial


def test_long_rope_takes_each_sequences_own_factors(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    sizes = {"max_position_embeddings": 512, "original_max_position_embeddings": 100}
    model = tiny.load(tiny.save(tiny.make_model("phi3", rope_parameters=rope, **sizes), tmp_path / "a"))
    sources, tokens = sources_of(tmp_path, "a"), tuple(np.random.default_rng(0).integers(2, 40, 150).tolist())
    asked = [LoglikelihoodRequest(tokens[:length], 50) for length in (60, 101, 102, 150)]
    asked += [GenerateRequest(tokens[:length], 8, (), GREEDY) for length in (60, 120)]
    engine = engine_of(sources, chunk_tokens=4096)
    for each in (asked, asked[:2]):
        assert_answers_as_stock(run_model(engine, sources.models["a"], each), model, each)


def test_a_routers_bias_stays_in_float32(tmp_path):
    save_family("GLM-4-MoE", tmp_path)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    for model, bias in {"base": 30.0, "a": 30.01, "b": 30.03}.items():
        edit_weights(tmp_path / model, lambda tensors, bias=bias: tensors | {name: torch.full((4,), bias)})
    written = weights_in(write(sources_of(tmp_path, "base", "a", "b", dtype="bfloat16"), tmp_path / "out", blend(1, 1)))
    torch.testing.assert_close(written[name], torch.full((4,), 30.04))
    assert written["lm_head.weight"].dtype == torch.bfloat16


def test_in_a_flat_config_the_layers_are_the_language_models_and_rope_stays_as_saved(tmp_path):
    def flat(config):
        config = config.pop("text_config") | config
        del config["rope_parameters"], config["layer_types"]
        return config | {"rope_theta": 5e5, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}

    load = save_family("Qwen2.5-VL", tmp_path)
    edit_config(tmp_path / "a", flat)
    path = LayerPath(name="path", ends="a", path=[Hop("a", layer) for layer in (0, 1, 1, 1, 2, 3)])
    out = write(sources_of(tmp_path, "a"), tmp_path / "out", path)
    model, config = load(out), json.loads((out / "config.json").read_text())
    assert (len(model.model.language_model.layers), len(model.model.visual.blocks)) == (6, 5)
    assert config["num_hidden_layers"] == 6 and config["text_config"]["rope_theta"] == config["rope_theta"] == 5e5
    assert model.config.text_config.rope_parameters["rope_theta"] == 5e5
