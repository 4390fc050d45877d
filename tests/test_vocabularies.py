"""Rows are matched by token, heads tied or not, and the result gets what it needs to behave."""

import json

import pytest
import tiny
import torch
from parts import blend_of, sources_of, write
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from evomerge.errors import InputError
from evomerge.merge.saved import Hop, LayerPath

TEMPLATE = "{% for turn in messages %}<x>{{ turn.content }}<y>{% endfor %}"


def rows(folder, token):
    """The token's embedding and head row, as stock transformers finds them."""
    model, index = tiny.load(folder), AutoTokenizer.from_pretrained(folder).get_vocab()[token]
    return torch.stack([model.get_input_embeddings().weight[index], model.get_output_embeddings().weight[index]])


def edit(file, change):
    content = json.loads(file.read_bytes())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def grown(tmp_path):
    """The id after the base's last is <x> in a, and <y> in b. a's embeddings are padded past its tokenizer."""
    base = tiny.make_model()
    tiny.save(base, tmp_path / "base")
    tiny.save_with_tokens(tiny.perturbed(base, 0.1, 1), tmp_path / "a", ["<x>", "<y>"], padding=5)
    tiny.save_with_tokens(tiny.perturbed(base, 0.1, 2), tmp_path / "b", ["<y>", "<z>", "<w>"])
    return tmp_path


def merged(folder, **output):
    sources = sources_of(folder, "base", "a", "b", **output)
    stage = blend_of("task_arithmetic", {"a": 0.7, "b": 0.6})
    return write(sources, folder / "out", stage)


@pytest.mark.parametrize(
    ("output", "tokens", "size"),
    [({}, "", 0), ({"like": "a"}, "xy", 7), ({"tokenizer": "b"}, "yzw", 3), ({"tokenizer": "union"}, "xyzw", 4)],
)
def test_rows_follow_their_tokens(grown, output, tokens, size):
    out, plain = merged(grown, **output), len(tiny.make_tokenizer())
    assert list(AutoTokenizer.from_pretrained(out).get_added_vocab())[2:] == [f"<{token}>" for token in tokens]
    assert tiny.load(out).lm_head.out_features == plain + size
    base, a, b = (rows(grown / name, "Q") for name in ("base", "a", "b"))
    torch.testing.assert_close(rows(out, "Q"), base + 0.7 * (a - base) + 0.6 * (b - base))
    for token, owner in {"x": "a", "z": "b"}.items():
        assert token not in tokens or torch.equal(rows(out, f"<{token}>"), rows(grown / owner, f"<{token}>"))
    if "y" in tokens:
        a, b = rows(grown / "a", "<y>"), rows(grown / "b", "<y>")
        torch.testing.assert_close(rows(out, "<y>"), (a + b) / 2 + 0.7 * (a - b) / 2 + 0.6 * (b - a) / 2)


def test_the_same_tokens_in_another_order(tmp_path):
    model = tiny.make_model()
    tiny.save(model, tmp_path / "a")
    ids = tiny.make_tokenizer().get_vocab()
    for matrix in (model.model.embed_tokens.weight, model.lm_head.weight):
        matrix[[ids["Q"], ids["A"]]] = matrix[[ids["A"], ids["Q"]]]
    edit(
        tiny.save(model, tmp_path / "b") / "tokenizer.json",
        lambda t: t["model"]["vocab"].update(Q=ids["A"], A=ids["Q"]),
    )
    sources = sources_of(tmp_path, "a", "b")
    stage = blend_of("linear", {"a": 1, "b": 1})
    assert torch.equal(
        tiny.load(write(sources, tmp_path / "out", stage)).lm_head.weight, tiny.load(tmp_path / "a").lm_head.weight
    )


def test_a_union_splits_text_with_the_merges_of_both(grown):
    size = len(tiny.make_tokenizer())

    def add_a_word(tokenizer):
        tokenizer["model"]["vocab"]["abcd"] = size
        tokenizer["model"]["merges"].append(["ab", "cd"])

    edit(tiny.save(tiny.make_model(seed=3, vocab_size=size + 1), grown / "b") / "tokenizer.json", add_a_word)
    out = merged(grown, like="a", tokenizer="union")
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (out, grown / "a"))
    assert ours.tokenize("<x>abcd ab") == ["<x>", "abcd", *theirs.tokenize(" ab")]
    assert theirs.get_vocab().items() <= ours.get_vocab().items()
    assert torch.equal(rows(out, "abcd"), rows(grown / "b", "abcd"))


def test_a_path_may_mix_vocabularies(grown):
    sources = sources_of(grown, "a", "b", tokenizer="union")
    stage = LayerPath(name="route", ends="b", path=[Hop("a", 0), Hop("b", 1)])
    out = write(sources, grown / "out", stage)
    assert torch.equal(rows(out, "<y>"), rows(grown / "b", "<y>")) and torch.equal(
        rows(out, "<x>"), rows(grown / "a", "<x>")
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("like", ["tied", "untied"])
def test_a_tied_head_meets_an_untied_one(tmp_path, family, like):
    for seed, name in enumerate(("tied", "untied")):
        tiny.save(tiny.make_model(family, seed=seed, tie_word_embeddings=name == "tied"), tmp_path / name)
    sources = sources_of(tmp_path, "tied", "untied", like=like)
    stage = blend_of("linear", {"tied": 1, "untied": 1})
    expected = (rows(tmp_path / "tied", "Q") + rows(tmp_path / "untied", "Q")) / 2
    torch.testing.assert_close(rows(write(sources, tmp_path / "out", stage), "Q"), expected)


def test_output_overrides_what_the_result_takes(grown):
    (grown / "a" / "chat_template.jinja").write_text(TEMPLATE)
    edit(grown / "a" / "generation_config.json", lambda c: c.update(eos_token_id=len(tiny.make_tokenizer()) + 1))
    with pytest.raises(InputError, match=r"needs <x>.*union"):
        merged(grown, like="b", chat_template="a")
    changes = {"config": {"rope_parameters": {"rope_theta": 5e5}}, "generation_config": {"top_k": 7, "do_sample": True}}
    out = merged(grown, like="b", tokenizer="union", chat_template="a", dtype="float16", **changes)
    tokenizer, generation = AutoTokenizer.from_pretrained(out), GenerationConfig.from_pretrained(out)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<x>a<y>"
    assert tokenizer.convert_ids_to_tokens(generation.eos_token_id) == ["</s>", "<y>"] and generation.top_k == 7
    assert AutoConfig.from_pretrained(out).rope_parameters == {"rope_theta": 5e5, "rope_type": "default"}
    assert tiny.load(out).dtype == torch.float16


@pytest.mark.parametrize("difference", ["vocabulary", "config"])
def test_a_source_is_compared_as_it_was_published(planted, search, cli, difference):
    if difference == "config":
        edit(planted / "b" / "config.json", lambda config: config.update(hidden_act="relu"))
    else:
        edit(planted / "b" / "tokenizer.json", lambda t: t["model"].update(merges=[]) or t["model"]["vocab"].pop("cd"))
    stage = {"name": "blend", "space": "parameters", "warm_start": 2, "candidates": 3}
    recipe = tiny.write_recipe(planted, "ab", ["prose", "write"], stages=[stage], output={"like": "a"})
    rivals = {row["name"]: row["scores"] for row in search(recipe).result["holdout"]["rivals"]}
    assert rivals["b"] == pytest.approx(json.loads(cli("eval", recipe, "b", "--holdout", "--json").out)["b"], rel=1e-4)


def test_a_search_over_differing_vocabularies_rebuilds(grown, search, cli):
    tiny.write_task(grown, "prose", "loglikelihood_rolling", tiny.rows_written_by(tiny.load(grown / "base"), 30))
    stages = [{"name": "blend", "space": "parameters", "warm_start": 3, "candidates": 4}]
    stages.append({"name": "route", "space": "data_flow", "warm_start": 2, "candidates": 4})
    run = search(tiny.write_recipe(grown, "ab", ["prose"], stages=stages, output={"tokenizer": "union"}))
    cli("apply", run.folder, "--out", grown / "again")
    assert (grown / "again" / "model.safetensors").read_bytes() == run.weights
    assert "<z>" in AutoTokenizer.from_pretrained(grown / "again").get_vocab()
