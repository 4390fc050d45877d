"""Stops a search at random moments, and fills its disk. The same command must then end as an undisturbed one does."""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import matplotlib.figure  # noqa: F401
import tiny

import evomerge.cli
import evomerge.commands.search  # imported once here, so that each forked search starts at once
from evomerge.merge.saved import SavedMerge

STAGES = [
    {"name": "blend", "space": "parameters", "method": "dare_ties", "warm_start": 6, "candidates": 24},
    {"name": "route", "space": "data_flow", "warm_start": 3, "candidates": 24},
]


def write_problem(folder):
    base = tiny.make_model()
    for name, model in {"base": base, "a": tiny.perturbed(base, 0.08, 1), "b": tiny.perturbed(base, 0.08, 2)}.items():
        tiny.save(model, folder / name)
    target = tiny.perturbed(tiny.perturbed(base, 0.06, 1), 0.04, 2)
    tiny.write_task(folder, "prose", "loglikelihood_rolling", tiny.rows_written_by(target, 60))
    tiny.write_task(folder, "write", "generate_until", tiny.random_rows(8))
    return tiny.write_recipe(folder, "ab", ["prose", "write"], stages=STAGES)


def command(recipe, out):
    sys.argv = ["evomerge", "search", str(recipe), "--out", str(out)]
    sys.stdout = sys.stderr = (recipe.parent / "log").open("w", buffering=1)
    evomerge.cli.main()


def run(recipe, out, after=None, then=None):
    """Returns the exit code, the last line said before `then` was called, and the time taken."""
    process, began = multiprocessing.get_context("fork").Process(target=command, args=(recipe, out)), time.monotonic()
    process.start()
    process.join(after)
    said = ""
    if process.is_alive():
        said = (recipe.parent / "log").read_text()
        then(process.pid)
        process.join()
    phases = [line for line in said.splitlines() if line[:1].islower() and "/s" not in line]
    return process.exitcode, phases[-1] if phases else "starting", time.monotonic() - began


def history(out):
    return (out / "history.jsonl").read_bytes() if (out / "history.jsonl").exists() else b""


def essentials(out):
    lines = map(json.loads, history(out).splitlines())
    weights = (out / "model" / "model.safetensors").read_bytes()
    return weights, [(line["stage"], line["candidate"], line["fitness"]) for line in lines]


def check_recovery(recipe, out, expected):
    """What is there is whole, and each line stays as it was, its time included: its work was not done again."""
    before = history(out)
    assert before.endswith(b"\n") or not before
    for file in out.glob("*.json"):
        json.loads(file.read_bytes())
    if (out / "merge.yaml").exists():
        SavedMerge.read(out / "merge.yaml")
    if (out / "model").exists():
        assert (out / "model" / "model.safetensors").read_bytes() == expected[0]
    assert run(recipe, out)[0] == 0, (recipe.parent / "log").read_text()
    assert essentials(out) == expected and history(out).startswith(before)
    assert {file.name for file in out.glob(".*")} <= {".lock"}
    shutil.rmtree(out)


def fill(ballast):
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="by SIGKILL; a tenth as many each by SIGINT and SIGTERM")
    parser.add_argument("--small-disk", type=Path, help="a folder on a file system of a few MB, which will be filled")
    arguments, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        recipe, out = write_problem(Path(scratch)), Path(scratch) / "run"
        code, _, seconds = run(recipe, out)
        assert code == 0, (recipe.parent / "log").read_text()
        expected = essentials(out)
        shutil.rmtree(out)
        counts = {signal.SIGKILL: arguments.kills} | dict.fromkeys(
            (signal.SIGINT, signal.SIGTERM), arguments.kills // 10
        )
        for kind, count in counts.items():
            phases = Counter()
            while phases.total() < count:
                code, phase, taken = run(
                    recipe, out, rng.uniform(0, seconds), lambda pid, kind=kind: os.kill(pid, kind)
                )
                phases[phase] += code != 0  # else it had finished first
                seconds = seconds if code else taken
                check_recovery(recipe, out, expected)
            print(f"{kind.name} {count} times, with nothing lost, while: {dict(phases)}", flush=True)
        if arguments.small_disk:
            if shutil.disk_usage(arguments.small_disk).total > 1 << 30:
                sys.exit("--small-disk must be a file system of its own, of at most 1 GB")
            out, ballast = arguments.small_disk / "run", arguments.small_disk / "ballast"
            for share in (0.1, 0.3, 0.5, 0.7, 0.8):
                code, phase, _ = run(recipe, out, share * seconds, lambda _: fill(ballast))
                message = (recipe.parent / "log").read_text().splitlines()[-1]
                assert code == 1 and message.startswith("error: "), message
                ballast.unlink()
                check_recovery(recipe, out, expected)
                print(f"A full disk, with nothing lost, while {phase}. {message}", flush=True)


if __name__ == "__main__":
    main()
