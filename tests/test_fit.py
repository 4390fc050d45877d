"""The fit, tasks of prompts alone, and the task that keeps chat."""

import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
import yaml
from parts import blend_of, engine_of, sources_of
from peft import LoraConfig, PeftModel, get_peft_model
from test_engine import requests
from test_families import save_family

import evomerge
from evomerge.engine.fit import least_squares
from evomerge.engine.requests import DistillationRequest, FitTask, LeastSquaresRequest
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Fit
from evomerge.runtime.pool_executor import PoolExecutor
from evomerge.runtime.result_cache import ResultCache

TASKS = tuple(FitTask(tuple(requests(12, seed=seed)[0]), weight) for seed, weight in enumerate((1.0, 0.6)))
REQUEST = LeastSquaresRequest(TASKS, ridge=0.2, focus=4.0)
HALVES = blend_of("task_arithmetic", {"a": 0.5, "b": 0.5})
STAGE = {"name": "blend", "space": "parameters", "warm_start": 4, "candidates": 4}


def fitted(sources, factors, changes=(0, 0, 0, 0)):
    fit = Fit(teachers={}).with_factors(factors, (1, *changes))
    return MergeGraph.of(sources, [HALVES.model_copy(update={"fit": fit})]).result


def fit(engine, sources, request=REQUEST, model=None):
    return engine.fit(
        model or MergeGraph.of(sources, [HALVES]).result, [sources.models[name] for name in "ab"], request
    )


def stock_fit(folder, load, names, request=REQUEST):
    """The method's formula, one sequence at a time through stock transformers, in float64."""
    model, a, b = (load(folder / name) for name in ("base", "a", "b"))
    for parameter, first, second in zip(model.parameters(), a.parameters(), b.parameters(), strict=True):
        parameter.copy_((first + second) / 2)
    for name in names:
        module, grams, seen = model.get_submodule(name), [], []
        with module.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0][0].double())):
            for task in request.tasks:
                weights = torch.cat(
                    [torch.tensor([1.0] * (r.length - r.scored) + [request.focus] * r.scored) for r in task.requests]
                )
                for each in task.requests:
                    model(torch.tensor([each.tokens[:-1]]), use_cache=False)
                inputs = torch.cat(seen[-len(task.requests) :])
                grams.append(
                    (inputs * (task.weight * weights / weights.sum() / inputs.square().mean(1))[:, None]).T @ inputs
                )
        own, *teachers = (each.get_submodule(name).weight for each in (model, a, b))
        own, *teachers = (each if isinstance(module, torch.nn.Linear) else each.T for each in (own, *teachers))
        wanted = sum((teacher - own).double() @ gram for teacher, gram in zip(teachers, grams, strict=True))
        own += wanted @ torch.linalg.inv(sum(grams) + request.ridge * sum(grams).diag().diag())
    return model


def in_forward_order(model):
    modules, names = dict(model.named_modules()), []
    for name, module in modules.items():
        if type(module).__name__ in ("Linear", "Conv1D") and any(part.isdecimal() for part in name.split(".")):
            module.register_forward_pre_hook(lambda *_, name=name: names.append(name))
    model(torch.arange(2, 9)[None])
    return names


def save_sources(folder, family):
    if family not in tiny.FAMILIES:
        return save_family(family, folder)
    base = tiny.make_model(family, layers=2)
    for seed, name in enumerate(("base", "a", "b")):
        tiny.save(tiny.perturbed(base, 0.05 * bool(seed), seed), folder / name)
    return tiny.load


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "Qwen3-Next", "Gemma 4 E2B"])
@pytest.mark.usefixtures("each_device")
def test_the_fit_is_its_formula_and_gradient_steps_lower_the_divergence(tmp_path, monkeypatch, family):
    monkeypatch.setattr(least_squares, "FULL_RANK", 128)
    load = save_sources(tmp_path, family)
    sources, names = sources_of(tmp_path, "base", "a", "b"), in_forward_order(load(tmp_path / "a"))
    names = [name for name in names if "shared_expert" not in name]
    engine = engine_of(sources, chunk_tokens=128)
    model = fitted(sources, fit(engine, sources).factors)
    expected = stock_fit(tmp_path, load, names[:12] if family != "Qwen3-Next" else names[:3])
    found = dict(model.items())
    for name in names[:12] if family != "Qwen3-Next" else names[:3]:
        tensor = engine.weight_cache.tensor(found[sources.template.naming.key(f"{name}.weight")]).cpu()
        torch.testing.assert_close(tensor, expected.get_submodule(name).weight, rtol=0, atol=3e-3)
    _, divergences = fit(engine, sources, DistillationRequest(TASKS, steps=12, seed=0), model)
    assert 0 < np.mean(divergences[-3:]) < np.mean(divergences[:3])


def test_a_router_that_is_a_linear_module_is_left_as_blended(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "phimoe", tiny.FAMILIES["mixtral"])
    save_sources(tmp_path, "phimoe")
    sources = sources_of(tmp_path, "base", "a", "b")
    names = fit(engine_of(sources), sources).factors.tensors
    assert names and all("self_attn" in name for name in names)


def test_the_first_gradient_step_has_the_divergence_of_stock_transformers(tmp_path):
    save_sources(tmp_path, "llama")
    sources = sources_of(tmp_path, "base", "a", "b")
    engine, asked = engine_of(sources), [task.requests[0]._replace(scored=2) for task in TASKS]
    model = fitted(sources, fit(engine, sources).factors)
    student = tiny.load(tmp_path / "base")
    student.load_state_dict(
        {sources.template.naming.name(key): engine.weight_cache.tensor(t) for key, t in model.items()}
    )
    expected = 0
    for name, request in zip("ab", asked, strict=True):
        theirs, ours = (
            each(torch.tensor([request.tokens[:-1]])).logits[0, -2:].log_softmax(-1)
            for each in (tiny.load(tmp_path / name), student)
        )
        expected += (theirs.exp() * (theirs - ours)).sum().item() / 2
    request = DistillationRequest(tuple(FitTask((each,), 1.0) for each in asked), steps=1, seed=0)
    assert fit(engine, sources, request, model).divergences == pytest.approx([expected], rel=0.02)


@pytest.mark.parametrize("setting", range(4))
def test_a_candidate_is_close_to_a_fit_with_its_settings(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(least_squares, "FULL_RANK", 128)
    save_sources(tmp_path, "llama")
    sources, changes = sources_of(tmp_path, "base", "a", "b"), 0.3 * np.eye(4)[setting]
    ridge, focus, *weights = np.exp(changes) * [REQUEST.ridge, REQUEST.focus, *(task.weight for task in TASKS)]
    # The derivative in `focus` leaves the prompts' weights as they are.
    totals = [
        [sum(r.length + (f - 1) * r.scored for r in task.requests) for f in (focus, REQUEST.focus)] for task in TASKS
    ]
    tasks = tuple(
        task._replace(weight=weight * new / old)
        for task, weight, (new, old) in zip(TASKS, weights, totals, strict=True)
    )
    engine = engine_of(sources)
    first, again = (fit(engine, sources, each).factors for each in (REQUEST, LeastSquaresRequest(tasks, ridge, focus)))
    start, guess, exact = (
        engine.weight_cache.tensor(dict(model.layers[0].lazy_tensors)["self_attn.q_proj.weight"])
        for model in (fitted(sources, first), fitted(sources, first, changes), fitted(sources, again))
    )
    assert (guess - exact).norm() < 0.3 * (start - exact).norm()


def test_a_fit_is_the_same_with_little_memory_on_a_gpu(tmp_path, gpu):
    save_sources(tmp_path, "llama")
    sources, results = sources_of(tmp_path, "base", "a", "b"), []
    for changes in ({}, {"live": 0, "kv_cache": 0, "states": 0, "resident": 0}):
        engine = engine_of(sources, **changes)
        model = fitted(sources, fit(engine, sources).factors)
        results.append(fit(engine, sources, DistillationRequest(TASKS, steps=2, seed=0), model))
    assert results[0] == results[1]


@pytest.fixture
def teachers(tmp_path):
    """Two adapters that each give one answer to any prompt, and for each a file of prompts in letters of its own."""
    tiny.save(tiny.make_model(), tmp_path / "base")
    for seed, (name, answer) in enumerate({"a": "xyz\n", "b": "klm\n"}.items()):
        torch.manual_seed(seed)
        adapted = get_peft_model(tiny.load(tmp_path / "base"), LoraConfig(r=4, target_modules="all-linear"))
        adam, ending = torch.optim.Adam(adapted.parameters(), 0.02), torch.tensor(tiny.make_tokenizer().encode(answer))
        for _ in range(40):
            tokens = torch.cat([torch.randint(2, 28, (16, 8)), ending.expand(16, -1)], 1)
            adapted(tokens, labels=tokens.masked_fill(torch.arange(12) < 8, -100)).loss.backward()
            adam.step()
            adam.zero_grad()
        adapted.save_pretrained(tmp_path / name)
        rng = random.Random(seed)
        rows = [{"text": "".join(rng.choices(("efghij", "opqrst")[seed], k=8))} for _ in range(80)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def prompts_recipe(folder, models="ab", stage=STAGE, **keys):
    tasks = [
        {
            "name": f"like {name}",
            "data": f"{name}.jsonl",
            "prompt": "text",
            "teacher": name,
            "generation": {"max_gen_toks": 4},
        }
        for name in models
    ]
    return tiny.write_recipe(folder, models, tasks, task_path=None, stages=[stage], **keys)


def test_a_search_from_prompts_alone_is_a_value(teachers, search, cli, each_device):
    run, tokens = search(recipe := prompts_recipe(teachers)), torch.arange(2, 22)[None]
    assert run.merge["format"] == 2 and run.merge["stages"][0]["fit"]["teachers"] == {"like a": "a", "like b": "b"}
    rivals = {each["name"]: each["scores"] for each in run.result["holdout"]["rivals"]}
    assert rivals["a"]["like a"] == rivals["b"]["like b"] == 1 and run.result["verdict"] == "better"
    assert {(each["teacher"], each["teachers_answer"]) for each in run.result["samples"]} == {
        ("a", "xyz"),
        ("b", "klm"),
    }
    assert run.result["holdout"]["winner"]["fitness"] > 0.9
    model, tokenizer = tiny.load(run.folder / "model"), tiny.make_tokenizer()
    for each in run.result["samples"]:
        prompt = torch.tensor([tokenizer.encode(each["prompt"])])
        answer = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert each["answer"] == tokenizer.decode(answer, skip_special_tokens=True).split("\n")[0]
    assert all(text in (run.folder / "report.html").read_text() for text in ("<pre>klm</pre>", "blend: The fit<"))
    assert "| blend | like a | a |" in (run.folder / "model" / "README.md").read_text()
    (scores,) = json.loads(cli("eval", recipe, run.folder / "model", "--holdout", "--json").out).values()
    assert scores == pytest.approx(run.result["holdout"]["winner"]["scores"])

    (teachers / "a.jsonl").unlink()
    cli("apply", run.folder, "--out", teachers / "rebuilt")
    assert (teachers / "rebuilt" / "model.safetensors").read_bytes() == run.weights
    cli("apply", run.folder, "--out", teachers / "adapter", "--adapter", "--max-error", 0)
    adapted = PeftModel.from_pretrained(tiny.load(teachers / "base"), teachers / "adapter")
    torch.testing.assert_close(
        adapted(tokens).logits, tiny.load(teachers / "rebuilt")(tokens).logits, rtol=0, atol=1e-3
    )

    (factors,) = run.folder.glob("fit/*")
    factors.write_bytes(factors.read_bytes()[:-1] + b"!")
    assert "not the ones" in cli("apply", run.folder, "--out", teachers / "other", fails=True).err
    factors.unlink()
    assert "needs its fitted factors" in cli("apply", run.folder, "--out", teachers / "other", fails=True).err


def test_two_workers_share_a_fit_and_score_the_sources_meanwhile(teachers, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("evomerge.engine.fit.distillation._MIN_PIECE_TOKENS", 20)
    recipe, pieces, ahead = prompts_recipe(teachers), [], []
    call_each, compute_ahead = PoolExecutor._call_each, ResultCache._compute_ahead
    monkeypatch.setattr(PoolExecutor, "_call_each", lambda *given: pieces.append(len(given[2])) or call_each(*given))
    monkeypatch.setattr(ResultCache, "_compute_ahead", lambda *given: ahead.append(compute_ahead(*given)) or ahead[-1])
    one, two = (evomerge.search(recipe, teachers / str(count), device="cpu", workers=count) for count in (1, 2))
    assert (one.model / "model.safetensors").read_bytes() == (two.model / "model.safetensors").read_bytes()
    assert one.result["holdout"] == two.result["holdout"] and one.result["stages"] == two.result["stages"]
    assert "gradient steps" in one.result["stages"][0]["winner"]["origin"] and 2 in pieces and any(ahead)


def test_agreement_is_the_share_of_the_teachers_tokens_that_stock_transformers_predicts(teachers, cli):
    (scores,) = json.loads(
        cli("eval", prompts_recipe(teachers, "a", holdout=0), teachers / "base", "--json").out
    ).values()
    base, tokenizer, shares = tiny.load(teachers / "base"), tiny.make_tokenizer(), []
    teacher = PeftModel.from_pretrained(tiny.load(teachers / "base"), teachers / "a")
    for line in (teachers / "a.jsonl").read_text().splitlines():
        prompt = tokenizer(json.loads(line)["text"], return_tensors="pt").input_ids
        whole = teacher.generate(
            input_ids=prompt, max_new_tokens=4, do_sample=False, eos_token_id=[1, *tokenizer.encode("\n")]
        )
        predicted = base(whole[:, :-1]).logits.argmax(-1)
        shares.append((predicted == whole[:, 1:])[0, prompt.shape[1] - 1 :].float().mean().item())
    assert scores["like a"] == pytest.approx(np.mean(shares))


def test_a_fitted_search_replays_and_is_the_same_on_two_workers(teachers, search, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    stages = [STAGE, {"name": "route", "space": "data_flow", "warm_start": 1, "candidates": 3}]
    recipe = prompts_recipe(teachers)
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"stages": stages}))
    alone = search(recipe, "--device", "cpu")
    assert search(recipe, "--device", "cpu", "--workers", 2, out="pool").weights == alone.weights
    (teachers / "again").mkdir()
    shutil.copy(alone.folder / "state.sqlite", teachers / "again")
    monkeypatch.setattr("evomerge.engine.engine.Engine.fit", None)
    assert search(recipe, "--device", "cpu", out="again").weights == alone.weights


def test_a_fit_that_does_harm_is_dropped_for_the_warm_start(teachers, search, monkeypatch):
    named = least_squares.named_factors
    monkeypatch.setattr(
        least_squares, "named_factors", lambda key, module, outer, inner: named(key, module, -9 * outer, inner)
    )
    run = search(prompts_recipe(teachers))
    assert "so it is dropped" in run.output.err and run.merge["format"] == 1
    assert "likelihood" in (run.folder / "warm_start.jsonl").read_text()


def test_where_no_source_can_teach_the_warm_start_runs_first(teachers, search):
    tiny.write_task(
        teachers, "hard", "multiple_choice", [row | {"options": [*"abcdefgh"]} for row in tiny.random_rows(80)]
    )
    recipe = yaml.safe_load(prompts_recipe(teachers).read_text())
    recipe["fitness"] |= {"task_path": "tasks", "tasks": [*recipe["fitness"]["tasks"], "hard"]}
    (teachers / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run = search(teachers / "recipe.yaml")
    assert run.output.err.index("warm start") < run.output.err.index("fitting")


@pytest.mark.parametrize(
    ("keys", "fits"),
    [
        ({}, True),
        ({"method": "task_arithmetic"}, False),
        ({"warm_start": False}, False),
        ({"method": "ties", "fit": True}, True),
    ],
)
def test_a_stated_search_has_no_fit(teachers, cli, keys, fits):
    assert yaml.safe_load(cli("check", prompts_recipe(teachers, stage=STAGE | keys)).out)["stages"][0]["fit"] == fits


def test_init_offers_a_teacher_and_check_names_a_source_without_a_task(teachers, cli):
    cli("init", teachers / "a", teachers / "b", "--data", teachers / "a.jsonl", "--out", teachers / "new.yaml")
    assert yaml.safe_load((teachers / "new.yaml").read_text())["fitness"]["tasks"][0]["teacher"] == "a"
    assert "No task measures 'b'" in cli("check", teachers / "new.yaml").out


def test_a_teacher_that_answers_nothing_is_named(teachers, cli):
    recipe = prompts_recipe(teachers)
    recipe.write_text(recipe.read_text().replace("max_gen_toks: 4", "{max_gen_toks: 4, until: [x]}"))
    assert "'a' writes nothing before" in cli("search", recipe, "--out", teachers / "run", fails=True).err


def give_template(folder, end):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["?"], special_tokens=True)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}END{% endfor %}".replace(
        "END", end
    )
    tokenizer.chat_template += "{% if add_generation_prompt %}a:{% endif %}"
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("chatting", ["b", "base"])
def test_chat_is_kept_by_default(teachers, search, cli, monkeypatch, chatting):
    fitted_on, fit = [], ResultCache.fit
    monkeypatch.setattr(ResultCache, "fit", lambda *given: fitted_on.append(given[-1].tasks[0]) or fit(*given))
    give_template(teachers / chatting, "</s>")
    recipe = yaml.safe_load(prompts_recipe(teachers).read_text())
    del recipe["fitness"]["tasks"][1]
    (teachers / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert f"No task measures chat, so '{chatting}' will write" in cli("check", teachers / "recipe.yaml").out
    run = search(teachers / "recipe.yaml")
    assert run.merge["stages"][0]["fit"]["teachers"] == {"like a": "a", "chat": chatting}
    assert (
        run.result["tasks"][1]["origin"] == f"the prompts that {chatting} wrote" and run.result["tasks"][1]["held_out"]
    )
    # A chat model that is not the base learns the other task from written prompts too, beyond the file's 80.
    assert fitted_on and all((len(task.requests) > 80) == (chatting != "base") for task in fitted_on)
    (teachers / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"keep_chat": False}))
    assert "measures chat" not in cli("check", teachers / "recipe.yaml").out


def test_a_base_that_has_a_template_but_never_ends_a_turn_is_no_chat_model(teachers, cli):
    give_template(teachers / "base", "?")
    assert "measures chat" not in cli("check", prompts_recipe(teachers)).out
