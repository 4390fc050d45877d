"""Runs a stacked data-flow search at the paper's size, on tiny models in which a path and its scales are planted."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import tiny
from parts import sources_of, write

import evomerge
from evomerge.merge.saved import Hop, LayerPath, SavedMerge
from evomerge.optimize.optimizers.cma import Cma

POPULATION, DEPTH = 128, 32
# A run of the other model's layers, a skipped layer and an inserted one.
LAYERS = [("b" if 13 <= layer < 19 else "a", layer) for layer in range(DEPTH) if layer != 25]
LAYERS.insert(-1, ("b", 3))
SCALES = {4: 1.25, 22: 0.8}  # by step
PATH = [Hop(*layer, SCALES.get(step, 1.0)) for step, layer in enumerate(LAYERS)]


def plant(folder: Path) -> None:
    """Writes two unrelated models, and a task of texts that the planted path samples."""
    for seed, name in enumerate("ab"):
        model = tiny.make_model(layers=DEPTH, seed=seed)
        # As in a trained model, one layer changes the hidden state a little, and the predictions are confident.
        model.model.embed_tokens.weight *= 15
        model.lm_head.weight *= 5
        tiny.save(model, folder / name)
    stage = LayerPath(name="target", ends="a", path=tuple(PATH))
    target = tiny.load(write(sources_of(folder, "a", "b"), folder / "target", stage))
    tiny.write_task(folder, "prose", "loglikelihood_rolling", tiny.rows_written_by(target, 3000))


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    """Returns the function, wrapped so that it appends the time of each call to `seconds`."""

    def wrapped(*arguments: Any) -> Any:
        began, result = time.perf_counter(), function(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    return wrapped


def main() -> None:
    """Prints what was found beside what was planted, and fails unless the path and the scales agree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=100)
    parser.add_argument("--documents", type=int, default=16)
    parser.add_argument("--steps", type=int, default=400, help="of gradient; with 0, CMA-ES sets the scales")
    parser.add_argument("--paper-start", action="store_true")
    options, seconds = parser.parse_args(), list[float]()
    Cma.ask, Cma.tell = timed(Cma.ask, seconds), timed(Cma.tell, seconds)
    candidates = POPULATION * options.generations
    stage = {"name": "route", "space": "data_flow", "order": "stacked", "paper_start": options.paper_start, "pace": 1}
    stage |= {"population": POPULATION, "candidates": candidates, "documents": options.documents}
    stage |= {"warm_start": options.steps or False}
    with tempfile.TemporaryDirectory() as name:
        plant(folder := Path(name))
        recipe = tiny.write_recipe(folder, "ab", ["prose"], holdout=0.1, stages=[stage])
        run = evomerge.search(
            recipe, out=folder / "run", on_generation=lambda each: print(each.number, each.median, flush=True)
        )
        found = getattr(SavedMerge.read(run.merge).stages[0], "path", ())
    for label, path in (("planted", PATH), ("found", found)):
        print(f"{label}:", *(f"{hop.model}{hop.layer}*{hop.scale:.2f}" for hop in path))
    print(f"The optimiser took {1000 * sum(seconds) / candidates:.2f} ms a candidate.")
    if [hop[:2] for hop in found] != LAYERS:
        sys.exit("The path was not found.")
    error = max(abs(ours.scale / planted.scale - 1) for ours, planted in zip(found, PATH, strict=True))
    print(f"The path was found, and every scale is within {error:.0%}.")
    sys.exit(error > 0.15)


if __name__ == "__main__":
    main()
