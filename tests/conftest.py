import json
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")

import pytest
import tiny
import torch
import yaml
from hypothesis import settings
from parts import take_fallbacks
from simulated_gpu import Card, simulated_gpu

from evomerge.cli import main
from evomerge.engine.native import attention

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # tiny tensors only lose by threads


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    take_fallbacks()
    attention._gpu_attention.cache_clear()


@pytest.fixture
def simulate():
    """Starts a simulated GPU for the rest of the test. Falling back would hide a fault, so both fail the test."""
    started = []
    with ExitStack() as stack:

        def start(**card):
            stack.close()
            attention._gpu_attention.cache_clear()
            started.append(stack.enter_context(simulated_gpu(Card(**card))))
            return started[-1]

        yield start
    assert not [fault for gpu in started for fault in gpu.faults]
    assert not take_fallbacks()


@pytest.fixture
def gpu(simulate):
    """The real GPU if there is one, and else a simulated one."""
    if not torch.cuda.is_available():
        simulate()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request, monkeypatch):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command as the shell would, in this process."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["evomerge", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        output = capsys.readouterr()
        assert bool(exit_.value.code) == fails, output.err
        return output

    return run


@pytest.fixture
def search(cli):
    """Runs a recipe, and reads back the run folder."""

    def run(recipe, *options, out="run"):
        folder = recipe.parent / out
        output = cli("search", recipe, "--out", folder, *options)
        return SimpleNamespace(
            folder=folder,
            output=output,
            result=json.loads((folder / "result.json").read_text()),
            merge=yaml.safe_load((folder / "merge.yaml").read_text()),
            history=[json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()],
            weights=(folder / "model" / "model.safetensors").read_bytes(),
        )

    return run


@pytest.fixture
def planted(tmp_path):
    """A base and two fine-tunes, with tasks at which base + 1.0 · a + 0.2 · b is the best model."""
    base = tiny.make_model()
    a, b = (tiny.perturbed(base, 0.08, seed, only="layers") for seed in (1, 2))
    for name, model in {"base": base, "a": a, "b": b}.items():
        tiny.save(model, tmp_path / name)
    for target, first, second in zip(base.parameters(), a.parameters(), b.parameters(), strict=True):
        target += 1.0 * (first - target) + 0.2 * (second - target)
    tiny.write_task(tmp_path, "prose", "loglikelihood_rolling", tiny.rows_written_by(base, 200))
    tiny.write_task(tmp_path, "choice", "multiple_choice", tiny.choices_answered_by(base, 120))
    tiny.write_task(tmp_path, "write", "generate_until", tiny.random_rows(12))
    return tmp_path
