"""A vision-language model's language model is merged, and the rest is kept."""

import json
import shutil
from functools import partial

import lm_eval
import pytest
import tiny
import torch
import transformers
from lm_eval.tasks import TaskManager
from parts import blend_of, sources_of, write
from peft import LoraConfig, get_peft_model
from test_families import FAMILIES, TEXT, save_family
from transformers import AutoModelForImageTextToText, AutoProcessor

from evomerge.merge.saved import Hop, LayerPath

FUNCTIONS = """
from PIL import Image

def picture(row):
    return [Image.open(row["file"])]

def grade(row, responses):
    return {"letters": sum(map(ord, responses[0])) % 101 / 101}
"""


def load(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("family", ["llava", "llava_next"])
def test_the_language_model_is_merged_and_the_tower_is_kept(planted, family):
    tiny.save_seeing(tiny.load(planted / "b"), planted / "seeing", family)
    sources = sources_of(planted, "base", "a", "seeing", like="seeing")
    stages = [
        blend_of("task_arithmetic", {"a": 0.7, "seeing": 0.5}),
        LayerPath(name="route", ends="blend", path=[Hop("blend", 0), Hop("a", 1), Hop("blend", 1), Hop("blend", 2)]),
    ]
    out, seeing = load(write(sources, planted / "out", *stages)), load(planted / "seeing")
    base, a, b = (tiny.load(planted / name).model.layers[1].mlp.up_proj.weight for name in ("base", "a", "b"))
    found = [layer.mlp.up_proj.weight for layer in out.model.language_model.layers[1:3]]
    torch.testing.assert_close(found, [a, base + 0.7 * (a - base) + 0.5 * (b - base)])
    kept = {name: tensor for name, tensor in seeing.state_dict().items() if "language_model.layers" not in name}
    torch.testing.assert_close({name: out.state_dict()[name] for name in kept}, kept, rtol=0, atol=0)
    inputs = AutoProcessor.from_pretrained(planted / "out")(torch.rand(3, 8, 8), "<image>Q:", return_tensors="pt")
    assert out(**inputs).logits.isfinite().all()


def save_llava(folder):
    tiny.save_seeing(tiny.load(folder / "b"), folder / "seeing")


def save_with_processor(folder, model_type, text, tower, tokens, ids, make_processor):
    """Replaces the planted models by vision-language ones. `ids` maps keys of the config to added tokens."""
    tokenizer = tiny.make_tokenizer()
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token="</s>", pad_token="</s>", extra_special_tokens=tokens
    )
    ids = {key: tokenizer.convert_tokens_to_ids(tokens[name]) for key, name in ids.items()}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text | {"vocab_size": len(tokenizer)}, vision_config=tower, **ids
    )
    config.mm_tokens_per_image = 4
    base = tiny.perturbed(AutoModelForImageTextToText.from_config(config).requires_grad_(False), 0.1, 0)
    for seed, name in enumerate(["base", "a", "b", "seeing"]):
        shutil.rmtree(folder / name, ignore_errors=True)
        tiny.perturbed(base, 0.05 * bool(seed), seed, only="language_model").save_pretrained(folder / name)
        make_processor(tokenizer).save_pretrained(folder / name)


def save_gemma(folder):
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    pictures, template = (
        transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8}),
        tiny.SEEING_TEMPLATE.replace("<image>", "<boi>"),
    )
    make = partial(transformers.Gemma3Processor, pictures, chat_template=template, image_seq_length=4)
    save_with_processor(folder, "gemma3", {}, tiny.VISION, tokens, {f"{name}_index": name for name in tokens}, make)


def save_qwen(folder):
    pytest.importorskip("torchvision")
    tokens = {f"{name}_token": f"<|{name}|>" for name in ("image", "video", "vision_start", "vision_end")}
    make = partial(
        transformers.Qwen3VLProcessor,
        transformers.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 64, "longest_edge": 64}),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        chat_template=tiny.SEEING_TEMPLATE.replace("<image>", "<|vision_start|><|image|><|vision_end|>"),
    )
    save_with_processor(folder, *FAMILIES["Qwen3.5"], tokens, {f"{name}_id": name for name in tokens}, make)


@pytest.mark.parametrize(
    ("save", "chat"), [(save_llava, False), (save_llava, True), (save_gemma, True), (save_qwen, True)]
)
def test_an_image_task_is_searched_and_scored_as_lm_eval_scores_it(planted, search, cli, save, chat):
    save(planted)
    files = tiny.write_pictures(planted / "pictures", 10)
    rows = [row | {"file": str(file)} for row, file in zip(tiny.random_rows(10), files, strict=True)]
    functions = "doc_to_image: !function seen.picture\nprocess_results: !function seen.grade\n"
    keys = {"doc_to_text": "<image>{{text}}", "metric_list": tiny.metrics("letters")}
    tiny.write_task(planted, "look", "generate_until", rows, functions=functions, **keys)
    (planted / "tasks" / "seen.py").write_text(FUNCTIONS)
    stage = {"name": "blend", "space": "parameters", "warm_start": 2, "candidates": 4}
    tasks = [{"name": "look", "chat": chat}, {"name": "prose", "limit": 20}]
    recipe = tiny.write_recipe(planted, ["a", "seeing"], tasks, stages=[stage], holdout=0, keep_chat=False)
    run = search(recipe)
    assert len({line["scores"]["look"] for line in run.history}) > 1
    assert ("transformers backend" in run.output.err) == (save is save_qwen)
    (ours,) = json.loads(cli("eval", recipe, run.folder, "--json").out).values()
    theirs = lm_eval.simple_evaluate(
        "hf-multimodal", {"pretrained": str(run.folder / "model")}, ["look"], device="cpu", batch_size=1,
        task_manager=TaskManager(include_path=str(planted / "tasks"), include_defaults=False), apply_chat_template=chat,
        log_samples=False,
    )  # fmt: skip
    assert ours["look"] == pytest.approx(theirs["results"]["look"]["letters,none"])
    if save is save_llava:
        assert "not a vision-language" in cli("check", tiny.write_recipe(planted, "ab", ["look"]), fails=True).err


@pytest.mark.parametrize("family", ["Qwen2.5-VL", "Qwen3.5"])
def test_towers_that_differ_are_blended_and_an_adapter_may_change_one(tmp_path, cli, family):
    load_family = save_family(family, tmp_path)
    settings = LoraConfig(r=2, target_modules=["qkv", "q_proj"], init_lora_weights=False)
    adapted = get_peft_model(load_family(tmp_path / "base"), settings)
    adapted.save_pretrained(tmp_path / "lora")
    models = [{"model": "./a", "parameters": {"weight": 3}}, {"model": "./lora", "parameters": {"weight": 1}}]
    (tmp_path / "config.yml").write_text(json.dumps({"merge_method": "linear", "models": models}))
    cli("apply", tmp_path / "config.yml", "--out", tmp_path / "out")
    a, b = load_family(tmp_path / "a").state_dict(), adapted.merge_and_unload().state_dict()
    expected = {name: 0.75 * a[name] + 0.25 * b[name] for name in a}
    torch.testing.assert_close(load_family(tmp_path / "out").state_dict(), expected)
