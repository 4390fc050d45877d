"""Reading checkpoints and adapters, and writing a checkpoint."""

import json
import shutil

import pytest
import tiny
import torch
from huggingface_hub.errors import GatedRepoError
from parts import blend_of, resolve, sources_of, write
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from evomerge.checkpoint import writing
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.errors import InputError
from evomerge.merge.lazy import MergedTensor


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    ],
)
def test_an_adapter_is_what_peft_merges(tmp_path, family, settings):
    base = tiny.load(tiny.save(tiny.make_model(family), tmp_path / "base"))
    adapted = get_peft_model(base, LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    written = write(sources_of(tmp_path, "base", "adapter"), tmp_path / "out")
    assert_same_weights(tiny.load(written), adapted.merge_and_unload())


def test_shards_in_and_out(tmp_path, monkeypatch):
    model = tiny.make_model()
    tiny.save(model, tmp_path / "a", max_shard_size="20KB")
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)
    written = write(sources_of(tmp_path, "a"), tmp_path / "out")
    assert len(list(written.glob("*.safetensors"))) > 2
    assert_same_weights(tiny.load(written), model)


def test_a_checkpoint_saved_without_its_prefix_meets_one_saved_with_it(tmp_path):
    first, second = tiny.make_model("gpt2"), tiny.make_model("gpt2", seed=1)
    tiny.save(first, tmp_path / "a")
    file = tiny.save(second, tmp_path / "b") / "model.safetensors"
    bare = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}, file)
    sources = sources_of(tmp_path, "b", "a")
    stage = blend_of("linear", {"a": 1, "b": 1})
    for target, other in zip(first.parameters(), second.parameters(), strict=True):
        target.add_(other).div_(2)
    assert_same_weights(tiny.load(write(sources, tmp_path / "out", stage)), first)


def test_only_changed_and_unfrozen_tensors_are_merged(planted):
    blend = blend_of("ties", {"a": 1, "b": 1}, freeze=("layers.1.", "self_*proj"))
    model = resolve(sources_of(planted, "base", "a", "b"), blend)
    merged = [key for key, lazy in model.items() if isinstance(lazy, MergedTensor)]
    assert {key.layer for key in merged} == {0, 2}
    assert {key.role.split(".")[0] for key in merged} == {"mlp", "input_layernorm", "post_attention_layernorm"}


def test_a_hub_source_is_pinned_to_its_commit(tmp_path, monkeypatch):
    commit, repository = "c0ffee" * 6 + "abcd", tmp_path / "models--someone--tiny"
    tiny.save(tiny.make_model(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = open_sources({"a": Location.parse("someone/tiny@v2", tmp_path)})["a"]
    assert source.location == Location(hub="someone/tiny", revision=commit)


def test_damaged_and_quantised_checkpoints_are_named(tmp_path):
    folder = tiny.save(tiny.make_model(), tmp_path / "cut")
    shutil.copytree(folder, tmp_path / "quantised")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match="cut off"):
        sources_of(tmp_path, "cut")
    config = tmp_path / "quantised" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"bits": 4}}))
    with pytest.raises(InputError, match="unquantised"):
        sources_of(tmp_path, "quantised")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("form", ["single", "shards"])
def test_pickled_weights(tmp_path, form):
    model = tiny.make_model(tie_word_embeddings=True)
    folder, tensors = tiny.save(model, tmp_path / "a"), dict(model.state_dict())
    (folder / "model.safetensors").unlink()
    files = {
        name: f"pytorch_model-{len(name) % 2}.bin" if form == "shards" else "pytorch_model.bin" for name in tensors
    }
    for file in set(files.values()):
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(own, folder / file)
    if form == "shards":
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_weights(tiny.load(write(sources_of(tmp_path, "a"), tmp_path / "out")), model)


def test_a_pickle_runs_no_code_and_a_cut_off_one_is_named(tmp_path):
    file = tiny.save(tiny.make_model(), tmp_path / "a") / "pytorch_model.bin"
    (tmp_path / "a" / "model.safetensors").unlink()
    torch.save({"weight": Payload(tmp_path / "ran")}, file)
    with pytest.raises(InputError, match="could run code"):
        sources_of(tmp_path, "a")
    torch.save({"weight": Payload(tmp_path / "ran")}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before 1\.6"):
        sources_of(tmp_path, "a")
    assert not (tmp_path / "ran").exists()
    torch.save(tiny.make_model().state_dict(), file)
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(InputError, match="cut off"):
        sources_of(tmp_path, "a")


def test_mixed_dtypes_meet_in_float32_and_the_same_model_may_come_twice(tmp_path):
    first, second = tiny.make_model().to(torch.bfloat16), tiny.make_model(seed=1).to(torch.float16)
    tiny.save(first, tmp_path / "a")
    tiny.save(second, tmp_path / "b")
    (tmp_path / "again").symlink_to(tmp_path / "b")
    sources = sources_of(tmp_path, "a", "b", "again")
    stage = blend_of("linear", {"a": 2, "b": 1, "again": 1})
    expected = (2 * first.lm_head.weight.float() + second.lm_head.weight + second.lm_head.weight) / 4
    assert torch.equal(tiny.load(write(sources, tmp_path / "out", stage)).lm_head.weight, expected.to(torch.bfloat16))


def test_a_checkpoint_without_a_tokenizer_has_its_bases(planted):
    for file in (planted / "a").glob("tokenizer*"):
        file.unlink()
    written = write(sources_of(planted, "base", "a", like="a"), planted / "out")
    assert (written / "tokenizer.json").read_bytes() == (planted / "base" / "tokenizer.json").read_bytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saved", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"], "new tokens"])
def test_an_adapter_with_embeddings_on_a_tied_base_behaves_as_in_peft(tmp_path, saved):
    base, tokenizer = tiny.load(tiny.save(tiny.make_model("qwen3"), tmp_path / "base")), tiny.make_tokenizer()
    if saved == "new tokens":
        base.resize_token_embeddings(len(tokenizer) + tokenizer.add_tokens(["<x>"]), mean_resizing=False)
    settings = {"modules_to_save": saved} if isinstance(saved, list) else {}
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=not settings)
    tokenizer.save_pretrained(tmp_path / "adapter")
    written, tokens = (
        write(sources_of(tmp_path, "base", "adapter", like="adapter"), tmp_path / "out"),
        torch.arange(len(tokenizer))[None],
    )
    torch.testing.assert_close(tiny.load(written)(tokens).logits, adapted(tokens).logits, rtol=0, atol=1e-4)


def test_a_gated_model_says_how_to_get_access(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(InputError, match=r"accept its terms.*hf auth login"):
        open_sources({"a": Location(hub="someone/gated")})
