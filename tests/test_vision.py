"""A vision-language model's language model is merged, and the rest is kept."""

import json

import lm_eval
import pytest
import tiny
import torch
from lm_eval.tasks import TaskManager
from parts import blend_of, sources_of, write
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


@pytest.mark.parametrize("chat", [False, True])
def test_an_image_task_is_searched_and_scored_as_lm_eval_scores_it(planted, search, cli, chat):
    tiny.save_seeing(tiny.load(planted / "b"), planted / "seeing")
    files = tiny.write_pictures(planted / "pictures", 10)
    rows = [row | {"file": str(file)} for row, file in zip(tiny.random_rows(10), files, strict=True)]
    functions = "doc_to_image: !function seen.picture\nprocess_results: !function seen.grade\n"
    keys = {"doc_to_text": "<image>{{text}}", "metric_list": tiny.metrics("letters")}
    tiny.write_task(planted, "look", "generate_until", rows, functions=functions, **keys)
    (planted / "tasks" / "seen.py").write_text(FUNCTIONS)
    stage = {"name": "blend", "space": "parameters", "warm_start": 2, "candidates": 4}
    tasks = [{"name": "look", "chat": chat}, {"name": "prose", "limit": 20}]
    recipe = tiny.write_recipe(planted, ["a", "seeing"], tasks, stages=[stage], holdout=0)
    run = search(recipe)
    assert len({line["scores"]["look"] for line in run.history}) > 1 and "transformers backend" not in run.output.err
    (ours,) = json.loads(cli("eval", recipe, run.folder, "--json").out).values()
    theirs = lm_eval.simple_evaluate(
        "hf-multimodal", {"pretrained": str(run.folder / "model")}, ["look"], device="cpu", batch_size=1,
        task_manager=TaskManager(include_path=str(planted / "tasks"), include_defaults=False), apply_chat_template=chat,
        log_samples=False,
    )  # fmt: skip
    assert ours["look"] == pytest.approx(theirs["results"]["look"]["letters,none"])
    assert "not a vision-language model" in cli("check", tiny.write_recipe(planted, "ab", ["look"]), fails=True).err
