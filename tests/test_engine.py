"""The engine against stock transformers, one request at a time."""

import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import blend_of, engine_of, is_native, resolve, run_model, sources_of, take_fallbacks, write

from evomerge.engine.native import scheduler, scoring
from evomerge.engine.native.cuda_graphs import WITHOUT_GRAPHS
from evomerge.engine.native.decode_runner import DecodeRunner
from evomerge.engine.prefix_tree import PrefixTree
from evomerge.engine.requests import GenerateRequest, GradientRequest, LoglikelihoodRequest
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Blend, Hop, LayerPath

GREEDY = (("do_sample", False),)


def requests(count=14, shared=20, seed=0):
    rng = random.Random(seed)
    stem = rng.choices(range(2, 40), k=shared)
    sequences = [
        (*stem[: rng.choice([0, 3, shared])], *rng.choices(range(2, 40), k=rng.randint(2, 30))) for _ in range(count)
    ]
    likelihoods = [LoglikelihoodRequest(tokens, rng.randint(1, len(tokens) - 1)) for tokens in sequences]
    prompts = [*sequences, sequences[0][:1]]
    return likelihoods, [
        GenerateRequest(prompt, rng.randint(1, 30), (), GREEDY, seed) for seed, prompt in enumerate(prompts)
    ]


def stock_likelihood(model, request):
    tokens = torch.tensor(request.tokens)
    return model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[-request.scored :].sum()


def stock_text(model, request):
    prompt = torch.tensor([request.prompt])
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_tokens, **dict(request.options)
    )
    return tiny.make_tokenizer().decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def assert_answers_as_stock(responses, model, asked, atol=2e-4):
    for request, response in zip(asked, responses, strict=True):
        if isinstance(request, GenerateRequest):
            assert response.text == stock_text(model, request)
        else:
            np.testing.assert_allclose(response.value, stock_likelihood(model, request), atol=atol)


def mixed_requests(*arguments, **keys):
    likelihoods, generations = requests(*arguments, **keys)
    return random.Random(0).sample(likelihoods + generations, len(likelihoods) + len(generations))


@given(st.lists(st.lists(st.integers(0, 2), max_size=40).map(tuple), min_size=1, max_size=30).map(sorted))
def test_a_tree_holds_each_prefix_once_and_shows_a_node_its_ancestors(sequences):
    tree = PrefixTree(sequences)
    assert tree.size == len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})
    seen = {}
    for chunk in tree.chunks(128, torch.device("cpu")):
        for node in range(chunk.nodes.start, chunk.nodes.stop):
            block = (node - chunk.nodes.start) // (len(chunk.tokens) // len(chunk.metadata.rows))
            listed = chunk.metadata.rows[block, : chunk.metadata.counts[block]].tolist()
            seen[node] = [row for row in listed if row <= node < chunk.metadata.ends[row]]
    for path in tree.paths:
        assert all(seen[node] == path[: depth + 1].tolist() for depth, node in enumerate(path))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.usefixtures("each_device")
def test_family_answers_as_stock(tmp_path, family):
    model = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "a"))
    sources = sources_of(tmp_path, "a")
    engine = engine_of(sources, chunk_tokens=128, pass_tokens=200, logit_rows=24)
    assert is_native(engine) == (family != "bloom")
    asked = mixed_requests()
    assert_answers_as_stock(run_model(engine, sources.models["a"], asked), model, asked)
    assert set(take_fallbacks()) <= ({WITHOUT_GRAPHS} if family in ("mixtral", "qwen3_moe") else set())


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.usefixtures("each_device")
def test_attention_over_more_than_256_keys_is_that_of_transformers(tmp_path, window):
    model = tiny.make_model("mistral", max_position_embeddings=1024, sliding_window=window)
    model, sources = tiny.load(tiny.save(model, tmp_path / "a")), sources_of(tmp_path, "a")
    stem = tuple(random.Random(0).choices(range(2, 40), k=530))
    sequences = [stem, (*stem[:400], 5, 6, 7), stem[:257], stem[:250], stem[100:140]]
    asked = [LoglikelihoodRequest(tokens, 30) for tokens in sequences]
    asked += [GenerateRequest(tokens, 12, (), GREEDY) for tokens in sequences]
    engine = engine_of(sources, chunk_tokens=128, kv_cache=1 << 20)
    assert is_native(engine)
    assert_answers_as_stock(run_model(engine, sources.models["a"], asked), model, asked)


@pytest.mark.usefixtures("each_device")
def test_compiled_layers_answer_as_stock(planted, caplog):
    sources, asked = sources_of(planted, "a"), mixed_requests()
    answers = run_model(engine_of(sources, compiled=True), sources.models["a"], asked)
    assert_answers_as_stock(answers, tiny.load(planted / "a"), asked)
    assert "Running uncompiled" not in caplog.text


def test_a_wrong_attention_function_is_caught_at_start_up(planted, monkeypatch):
    monkeypatch.setattr("evomerge.engine.native.attention._attend", lambda query, *_: query)
    sources, asked = sources_of(planted, "a"), mixed_requests(4)
    engine = engine_of(sources)
    assert not is_native(engine)
    assert_answers_as_stock(run_model(engine, sources.models["a"], asked), tiny.load(planted / "a"), asked)


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.7}, {"num_beams": 2}, {"do_sample": True, "top_k": 1, "temperature": 2.0}]
)
@pytest.mark.usefixtures("each_device")
def test_generation_options_are_honoured(planted, options):
    sources = sources_of(planted, "a")
    generations = [request._replace(options=tuple(options.items())) for request in requests(5)[1]]
    answers = run_model(engine_of(sources), sources.models["a"], generations)
    assert_answers_as_stock(answers, tiny.load(planted / "a"), generations)


@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.usefixtures("each_device")
def test_a_small_cache_and_few_slots_change_no_answer(planted, monkeypatch, burst):
    monkeypatch.setattr(scheduler, "_LONGEST_BURST", {"cpu": burst, "cuda": burst})
    monkeypatch.setattr(scheduler, "_HEADROOM", 5)
    sources, generations = sources_of(planted, "a"), requests(30)[1]
    row_bytes = 3 * 2 * 16 * 4
    answers = run_model(engine_of(sources, kv_cache=110 * row_bytes, sequences=6), sources.models["a"], generations)
    assert_answers_as_stock(answers, tiny.load(planted / "a"), generations)


@pytest.mark.usefixtures("each_device")
def test_sampling_follows_the_model_and_the_seed_alone(planted):
    sources, options = sources_of(planted, "a"), (("do_sample", True), ("temperature", 0.7), ("top_k", 0))
    generations = [GenerateRequest((5, 6, 7), 1, (), options, seed) for seed in range(3000)]
    texts = [each.text for each in run_model(engine_of(sources), sources.models["a"], generations)]
    chances = (tiny.load(planted / "a")(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.7).softmax(-1)
    for token in range(2, 28):
        assert texts.count(tiny.LETTERS[token - 2]) / len(texts) == pytest.approx(chances[token].item(), abs=0.025)
    long = [request._replace(max_tokens=20) for request in generations[:12]]
    first, second = (run_model(engine_of(sources, sequences=n), sources.models["a"], long) for n in (3, 12))
    assert first == second and len(set(first)) > 6


@pytest.mark.parametrize("options", [GREEDY, (("repetition_penalty", 1.3),), (("do_sample", True),)])
@pytest.mark.usefixtures("each_device")
def test_drafts_save_steps_and_change_no_answer(planted, monkeypatch, options):
    monkeypatch.setattr(scheduler, "_LONGEST_BURST", {"cpu": 1, "cuda": 1})
    sources, steps, decode = sources_of(planted, "a"), [], DecodeRunner.decode
    engine, generations = engine_of(sources), [each._replace(options=options) for each in requests(6)[1]]
    monkeypatch.setattr(DecodeRunner, "decode", lambda *arguments: steps.append(1) or decode(*arguments))

    def answers(lines, drafts):
        monkeypatch.setattr(scheduler, "_LINES_WITH_DRAFTS", {"cpu": lines, "cuda": lines})
        steps.clear()
        asked = [each._replace(draft=tuple(draft)) for each, draft in zip(generations, drafts, strict=True)]
        return run_model(engine, sources.models["a"], asked), len(steps)

    plain, plain_steps = answers(0, [()] * 7)
    right, right_steps = answers(128, [each.tokens for each in plain])
    partly, _ = answers(128, [(*each.tokens[:4], 9, 9, *each.tokens[5:]) for each in plain])
    assert plain == right == partly and right_steps < plain_steps / 3


def test_a_cpu_decodes_long_answers_with_packed_weights_as_stock(planted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sources, asked = sources_of(planted, "base", "a", "b"), [each._replace(max_tokens=30) for each in requests(3)[1]]
    stages, engine = candidates()[:2], engine_of(sources)  # the second is merged into the first one's buffers
    assert engine.plan.packed
    for number, output in enumerate(engine.run([resolve(sources, stage) for stage in stages], [asked])):
        stock = tiny.load(write(sources, planted / str(number), stages[number]))
        assert_answers_as_stock(output.responses, stock, asked)


def candidates():
    blends = [
        Blend(
            name="x", method=method, base="base", models={"a": {"weight": weight, "density": 0.6}, "b": {"weight": 0.4}}
        )
        for method, weight in [("dare_ties", 0.3), ("dare_ties", 0.9), ("ties", 0.5)]
    ]
    paths = [[("a", 0), ("b", 1), ("a", 2)], [("a", 0), ("b", 1), ("b", 1, 1.2), ("b", 2)], [("a", 0)]]
    return blends + [LayerPath(name="x", ends="a", path=[Hop(*hop) for hop in path]) for path in paths]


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
    sources, (likelihoods, generations) = sources_of(planted, "base", "a", "b"), requests(5)
    asked = likelihoods + generations if plan.get("live", True) else likelihoods
    stages = candidates()
    outputs = engine_of(sources, **plan).run([MergeGraph.of(sources).as_written(stage) for stage in stages], [asked])
    for number, (stage, output) in enumerate(zip(stages, outputs, strict=True)):
        assert_answers_as_stock(output.responses, tiny.load(write(sources, planted / str(number), stage)), asked)


def test_a_streamed_layer_is_read_once_for_the_population(planted, monkeypatch):
    sources = sources_of(planted, "base", "a", "b")
    engine, reads = engine_of(sources, live=0, resident=0), []
    from_host = engine.weight_cache._from_host
    monkeypatch.setattr(
        engine.weight_cache, "_from_host", lambda lazy, *rest: reads.append(lazy) or from_host(lazy, *rest)
    )
    list(engine.run([resolve(sources, step) for step in candidates()[:3]], [requests()[0]]))
    in_layers = [lazy for lazy in reads if "layers" in lazy.name]
    assert len(in_layers) == len(set(in_layers)) == 3 * 3 * 9


def test_paths_share_the_layers_that_they_begin_with(planted, monkeypatch):
    sources = sources_of(planted, "base", "a", "b")
    engine, runs = engine_of(sources), []
    layerwise = engine.backends[0]._live.layerwise
    run_layer = layerwise.run_layer
    monkeypatch.setattr(layerwise, "run_layer", lambda *arguments: runs.append(1) or run_layer(*arguments))
    list(engine.run([resolve(sources, step) for step in candidates()[3:]], [requests()[0]]))
    assert len(runs) == 5  # of eight layers in all


def test_running_out_of_memory_means_a_smaller_batch(planted, monkeypatch):
    sources, asked, read = sources_of(planted, "a"), mixed_requests(), scoring.gather_logprobs
    engine = engine_of(sources, logit_rows=256)

    def needy(layerwise, exit_, hidden, reading):
        if len(reading.nodes) > 32:
            raise torch.OutOfMemoryError
        return read(layerwise, exit_, hidden, reading)

    monkeypatch.setattr(scoring, "gather_logprobs", needy)
    assert_answers_as_stock(run_model(engine, sources.models["a"], asked), tiny.load(planted / "a"), asked)
    assert engine.plan.logit_rows == 32


@pytest.mark.usefixtures("each_device")
def test_nan_is_reported_and_does_not_reach_the_next_candidate(planted):
    broken = tiny.load(planted / "a")
    broken.model.layers[1].self_attn.k_proj.weight.fill_(torch.nan)
    tiny.save(broken, planted / "broken")
    sources, asked = sources_of(planted, "a", "broken"), mixed_requests(4)
    first, second = engine_of(sources).run([sources.models["broken"], sources.models["a"]], [asked])
    assert set(first.responses) == {None}
    assert_answers_as_stock(second.responses, tiny.load(planted / "a"), asked)


@pytest.mark.parametrize(
    "plan",
    [{}, {"live": 0, "kv_cache": 0, "resident": 0, "logit_rows": 16}, "transformers backend"],
    ids=["resident", "streamed", "transformers"],
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.usefixtures("each_device")
def test_gradients_are_those_of_autograd_through_the_stock_model(tmp_path, monkeypatch, family, plan):
    if plan == "transformers backend":
        monkeypatch.setattr("evomerge.engine.engine.start_native_backend", lambda *_: None)
        plan = {"chunk_tokens": 256}
    base = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "base"))
    tuned = [
        tiny.load(tiny.save(tiny.perturbed(base, 0.05, seed), tmp_path / name)) for seed, name in enumerate("ab", 1)
    ]
    sources, likelihoods = sources_of(tmp_path, "base", "a", "b"), requests(6)[0]
    model = resolve(sources, blend_of("task_arithmetic", {"a": 0.7, "b": 0.2}))
    grads = np.linspace(-1, 2, len(likelihoods))
    gradient = engine_of(sources, **plan).gradient(
        model, GradientRequest(likelihoods, lambda sums: (sums @ grads, grads))
    )

    weights, scale = torch.tensor([0.7, 0.2], requires_grad=True), torch.ones((), requires_grad=True)
    merged = {
        name: start + sum(w * (each.get_parameter(name) - start) for w, each in zip(weights, tuned, strict=True))
        for name, start in base.named_parameters()
    }
    layer = (base.transformer.h if family == "gpt2" else base.model.layers)[2]
    layer.register_forward_pre_hook(lambda _, arguments: (arguments[0] * scale, *arguments[1:]))
    call = lambda tokens: torch.func.functional_call(base, merged, tokens)  # noqa: E731
    value = sum(grad * stock_likelihood(call, request) for grad, request in zip(grads, likelihoods, strict=True))
    value.backward()
    assert gradient.value == pytest.approx(value.item(), rel=1e-4)
    np.testing.assert_allclose(sum(gradient.weights.values()), weights.grad, rtol=2e-3)
    assert set(take_fallbacks()) <= ({WITHOUT_GRAPHS} if family == "mixtral" else set())
    assert gradient.scales[2] == pytest.approx(scale.grad.item(), rel=2e-3, abs=1e-3)
