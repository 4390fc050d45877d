"""The paper's recipes, on tiny stand-ins."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import yaml

PAPER = Path(__file__).parents[1] / "recipes" / "paper"


@pytest.mark.parametrize("name", ["parameters", "data_flow", "both", "vision"])
def test_a_recipe_runs_from_end_to_end(tmp_path, search, cli, name):
    shutil.copytree(PAPER / "tasks", tmp_path / "tasks")
    recipe, base = yaml.safe_load((PAPER / f"{name}.yaml").read_text()), tiny.make_model("mistral")
    for seed, model in enumerate(recipe["models"], 1):
        tuned, folder = tiny.perturbed(base, 0.05, seed), tmp_path / model
        tiny.save_seeing(tuned, folder, "llava_next") if model == "llava" else tiny.save(tuned, folder)
        recipe["models"][model] = f"./{model}"
    recipe |= {"base": str(tiny.save(base, tmp_path / "base"))} if "base" in recipe else {}
    recipe["fitness"]["generation"] = {"max_gen_toks": 4}
    for stage in recipe["stages"]:
        stage |= {"candidates": 5} | ({"population": 4, "documents": 4, "selection": 4} if "repeats" in stage else {})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert "you must supply" in cli("check", tmp_path / "recipe.yaml", fails=True).err

    pictures = tiny.write_pictures(tmp_path / "data", 12)
    sums = [{"question": f"{n}に1を足すといくつですか。", "answer": n + 1} for n in range(16)]
    seen = [{"image": file.name, "question": "何色ですか。", "answer": "あかです"} for file in pictures]
    for file, rows in {"maths_search": sums[:12], "maths_test": sums[12:], "vqa": seen}.items():
        (tmp_path / "data" / f"{file}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = search(tmp_path / "recipe.yaml")
    assert len(run.history) == 5 * len(recipe["stages"]) and run.result["verdict"] == "inconclusive"
    assert {by for line in run.history for by in line["ranked_by"].values()} == {"metric"}
    assert not (run.folder / "warm_start.jsonl").read_text()


def test_an_answer_counts_only_if_it_is_right_and_in_japanese():
    tasks = runpy.run_path(str(PAPER / "tasks" / "paper_tasks.py"))

    def maths(response):
        return tasks["grade_maths"]({"answer": "1200"}, [response])["right_in_japanese"]

    assert maths("りんごは400個ずつ3箱あるので、答えは1,200個です。") == 1
    assert maths("りんごは1200個ずつ3箱あるので、答えは3600個です。") == 0
    assert maths("There are 3 boxes of 400 apples, so the answer is 1200.") == 0
    assert tasks["grade_vision"]({"answer": "あかいくるま"}, ["あおいくるま"])["rouge_l"] == pytest.approx(5 / 6)
    assert tasks["grade_vision"]({"answer": "あかいTOYOTAのくるまです"}, ["a red TOYOTA"])["rouge_l"] == 0
