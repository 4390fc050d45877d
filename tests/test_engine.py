"""The engine against stock transformers, one request at a time."""

import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import blend_of, engine_of, library_of, take_fallbacks, write

from evomerge.engine import generation, scoring
from evomerge.engine.cuda_graphs import WITHOUT_GRAPHS
from evomerge.engine.packing import Tree
from evomerge.engine.requests import Batch, Generate, Likelihood
from evomerge.merge.description import Blend, Hop, Route

GREEDY = (("do_sample", False),)


def requests(count=14, shared=20, seed=0):
    rng = random.Random(seed)
    stem = rng.choices(range(2, 40), k=shared)
    sequences = [
        (*stem[: rng.choice([0, 3, shared])], *rng.choices(range(2, 40), k=rng.randint(2, 30))) for _ in range(count)
    ]
    likelihoods = [Likelihood(tokens, rng.randint(1, len(tokens) - 1)) for tokens in sequences]
    prompts = [*sequences, sequences[0][:1]]
    return likelihoods, [Generate(prompt, rng.randint(1, 30), (), GREEDY, seed) for seed, prompt in enumerate(prompts)]


def stock_likelihood(model, request):
    tokens = torch.tensor(request.tokens)
    return model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[-request.scored :].sum()


def stock_text(model, request):
    prompt = torch.tensor([request.prompt])
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_tokens, **dict(request.options)
    )
    return tiny.make_tokenizer().decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def assert_answers_as_stock(answers, model, likelihoods, generations, atol=2e-4):
    np.testing.assert_allclose(answers.log_likelihoods, [stock_likelihood(model, r) for r in likelihoods], atol=atol)
    assert answers.texts == [stock_text(model, request) for request in generations]


@given(st.lists(st.lists(st.integers(0, 2), max_size=40).map(tuple), min_size=1, max_size=30).map(sorted))
def test_a_tree_holds_each_prefix_once_and_shows_a_node_its_ancestors(sequences):
    tree = Tree(sequences)
    assert tree.size == len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})
    seen = {}
    for chunk in tree.chunks(128, torch.device("cpu")):
        for node in range(chunk.nodes.start, chunk.nodes.stop):
            block = (node - chunk.nodes.start) // (len(chunk.tokens) // len(chunk.view.rows))
            listed = chunk.view.rows[block, : chunk.view.counts[block]].tolist()
            seen[node] = [row for row in listed if row <= node < chunk.view.ends[row]]
    for path in tree.paths:
        assert all(seen[node] == path[: depth + 1].tolist() for depth, node in enumerate(path))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.usefixtures("each_device")
def test_family_answers_as_stock(tmp_path, family):
    model = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "a"))
    library = library_of(tmp_path, "a")
    engine = engine_of(library, chunk_tokens=128, pass_tokens=200, logit_rows=24)
    assert engine.is_fast == (family != "bloom")
    asked = requests()
    assert_answers_as_stock(next(engine.answer([library.result], Batch(*asked))), model, *asked)
    assert set(take_fallbacks()) <= ({WITHOUT_GRAPHS} if family in ("mixtral", "qwen3_moe") else set())


@pytest.mark.usefixtures("each_device")
def test_compiled_layers_answer_as_stock(planted, caplog):
    library, asked = library_of(planted, "a"), requests()
    answers = next(engine_of(library, compiled=True).answer([library.result], Batch(*asked)))
    assert_answers_as_stock(answers, tiny.load(planted / "a"), *asked)
    assert "Running uncompiled" not in caplog.text


def test_a_wrong_attention_function_is_caught_at_start_up(planted, monkeypatch):
    monkeypatch.setattr("evomerge.engine.attention._attend", lambda query, *_: query)
    library, asked = library_of(planted, "a"), requests(4)
    engine = engine_of(library)
    assert not engine.is_fast
    assert_answers_as_stock(next(engine.answer([library.result], Batch(*asked))), tiny.load(planted / "a"), *asked)


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.7}, {"num_beams": 2}, {"do_sample": True, "top_k": 1, "temperature": 2.0}]
)
@pytest.mark.usefixtures("each_device")
def test_generation_options_are_honoured(planted, options):
    library = library_of(planted, "a")
    generations = [request._replace(options=tuple(options.items())) for request in requests(5)[1]]
    answers = next(engine_of(library).answer([library.result], Batch([], generations)))
    assert_answers_as_stock(answers, tiny.load(planted / "a"), [], generations)


@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.usefixtures("each_device")
def test_a_small_cache_and_few_slots_change_no_answer(planted, monkeypatch, burst):
    monkeypatch.setattr(generation, "_LONGEST_BURST", {"cpu": burst, "cuda": burst})
    monkeypatch.setattr(generation, "_HEADROOM", 5)
    library, generations = library_of(planted, "a"), requests(30)[1]
    row_bytes = 3 * 2 * 16 * 4
    answers = next(
        engine_of(library, cache=110 * row_bytes, sequences=6).answer([library.result], Batch([], generations))
    )
    assert_answers_as_stock(answers, tiny.load(planted / "a"), [], generations)


@pytest.mark.usefixtures("each_device")
def test_sampling_follows_the_model_and_the_seed_alone(planted):
    library, options = library_of(planted, "a"), (("do_sample", True), ("temperature", 0.7), ("top_k", 0))
    generations = [Generate((5, 6, 7), 1, (), options, seed) for seed in range(3000)]
    texts = next(engine_of(library).answer([library.result], Batch([], generations))).texts
    chances = (tiny.load(planted / "a")(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.7).softmax(-1)
    for token in range(2, 28):
        assert texts.count(tiny.LETTERS[token - 2]) / len(texts) == pytest.approx(chances[token].item(), abs=0.025)
    long = [request._replace(max_tokens=20) for request in generations[:12]]
    first, second = (
        next(engine_of(library, sequences=n).answer([library.result], Batch([], long))).texts for n in (3, 12)
    )
    assert first == second and len(set(first)) > 6


def candidates(library):
    blends = [
        Blend(
            name="x", method=method, base="base", models={"a": {"weight": weight, "density": 0.6}, "b": {"weight": 0.4}}
        )
        for method, weight in [("dare_ties", 0.3), ("dare_ties", 0.9), ("ties", 0.5)]
    ]
    paths = [[("a", 0), ("b", 1), ("a", 2)], [("a", 0), ("b", 1), ("b", 1, 1.2), ("b", 2)], [("a", 0)]]
    return blends + [Route(name="x", ends="a", path=[Hop(*hop) for hop in path]) for path in paths]


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"resident": 40_000},
        {"resident": 0},
        {"live": 0, "resident": 40_000},
        {"live": 0, "states": 0},
        {"spread": True},
    ],
    ids=["resident", "partly streamed", "streamed", "layer by layer", "one by one", "spread"],
)
@pytest.mark.usefixtures("each_device")
def test_every_memory_plan_scores_the_model_that_would_be_written(planted, plan):
    library, (likelihoods, generations) = library_of(planted, "base", "a", "b"), requests(5)
    generations = generations if plan.get("live", True) else []
    steps = candidates(library)
    answers = engine_of(library, **plan).answer(
        [library.folded(library.resolve(s)) for s in steps], Batch(likelihoods, generations)
    )
    for number, (step, found) in enumerate(zip(steps, answers, strict=True)):
        library.models["x"] = library.resolve(step)
        assert_answers_as_stock(found, tiny.load(write(library, planted / str(number))), likelihoods, generations)


def test_a_streamed_layer_is_read_once_for_the_population(planted, monkeypatch):
    library = library_of(planted, "base", "a", "b")
    engine, reads = engine_of(library, live=0, resident=0), []
    from_host = engine.store._from_host
    monkeypatch.setattr(engine.store, "_from_host", lambda term, *rest: reads.append(term) or from_host(term, *rest))
    list(engine.answer([library.resolve(step) for step in candidates(library)[:3]], Batch(requests()[0], [])))
    in_layers = [term for term in reads if "layers" in term.name]
    assert len(in_layers) == len(set(in_layers)) == 3 * 3 * 9


def test_paths_share_the_layers_that_they_begin_with(planted, monkeypatch):
    library = library_of(planted, "base", "a", "b")
    engine, runs = engine_of(library), []
    decoder = engine._live.decoder
    run_layer = decoder.run_layer
    monkeypatch.setattr(decoder, "run_layer", lambda *arguments: runs.append(1) or run_layer(*arguments))
    list(engine.answer([library.resolve(step) for step in candidates(library)[3:]], Batch(requests()[0], [])))
    assert len(runs) == 5  # of eight layers in all


def test_running_out_of_memory_means_a_smaller_batch(planted, monkeypatch):
    library, asked, read = library_of(planted, "a"), requests(), scoring.read
    engine = engine_of(library, logit_rows=256)

    def needy(decoder, exit_, hidden, reading):
        if len(reading.nodes) > 32:
            raise torch.OutOfMemoryError
        return read(decoder, exit_, hidden, reading)

    monkeypatch.setattr(scoring, "read", needy)
    assert_answers_as_stock(next(engine.answer([library.result], Batch(*asked))), tiny.load(planted / "a"), *asked)
    assert engine.plan.logit_rows == 32


@pytest.mark.usefixtures("each_device")
def test_nan_is_reported_and_does_not_reach_the_next_candidate(planted):
    broken = tiny.load(planted / "a")
    broken.model.layers[1].self_attn.k_proj.weight.fill_(torch.nan)
    tiny.save(broken, planted / "broken")
    library, asked = library_of(planted, "a", "broken"), requests(4)
    first, second = engine_of(library).answer([library.models["broken"], library.models["a"]], Batch(*asked))
    assert np.isnan(first.log_likelihoods).all() and set(first.texts) == {None}
    assert_answers_as_stock(second, tiny.load(planted / "a"), *asked)


@pytest.mark.parametrize(
    "plan", [{}, {"live": 0, "cache": 0, "resident": 0, "logit_rows": 16}], ids=["resident", "streamed"]
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.usefixtures("each_device")
def test_gradients_are_those_of_autograd_through_the_stock_model(tmp_path, family, plan):
    base = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "base"))
    tuned = [
        tiny.load(tiny.save(tiny.perturbed(base, 0.05, seed), tmp_path / name)) for seed, name in enumerate("ab", 1)
    ]
    library, likelihoods = library_of(tmp_path, "base", "a", "b"), requests(6)[0]
    model = library.resolve(blend_of("task_arithmetic", {"a": 0.7, "b": 0.2}))
    slopes = np.linspace(-1, 2, len(likelihoods))
    gradient = engine_of(library, **plan).differentiator()(model, likelihoods, lambda sums: (sums @ slopes, slopes))

    weights, scale = torch.tensor([0.7, 0.2], requires_grad=True), torch.ones((), requires_grad=True)
    merged = {
        name: start + sum(w * (each.get_parameter(name) - start) for w, each in zip(weights, tuned, strict=True))
        for name, start in base.named_parameters()
    }
    layer = (base.transformer.h if family == "gpt2" else base.model.layers)[2]
    layer.register_forward_pre_hook(lambda _, arguments: (arguments[0] * scale, *arguments[1:]))
    call = lambda tokens: torch.func.functional_call(base, merged, tokens)  # noqa: E731
    value = sum(slope * stock_likelihood(call, request) for slope, request in zip(slopes, likelihoods, strict=True))
    value.backward()
    assert gradient.value == pytest.approx(value.item(), rel=1e-4)
    np.testing.assert_allclose(sum(gradient.weights.values()), weights.grad, rtol=2e-3)
    assert set(take_fallbacks()) <= ({WITHOUT_GRAPHS} if family == "mixtral" else set())
    assert gradient.scales[2] == pytest.approx(scale.grad.item(), rel=2e-3, abs=1e-3)
