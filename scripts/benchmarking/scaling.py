"""Timing several workers against one."""

import json
import os

from benchmarking import ours


def compare(recipe, workers, scratch):
    os.environ["OMP_NUM_THREADS"] = "1"
    print(
        "| workers | whole run | a candidate | of which outside the workers | a candidate's own work |\n"
        + "| --- " * 5
        + "|"
    )
    outcomes = []
    for count in (1, workers):
        folder = scratch / f"workers-{count}"
        run, _, _ = ours.search(recipe, folder, ["--workers", count])
        lines = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
        later = [line for line in lines if line["generation"]]  # the first generation compiles
        seconds = (lines[-1]["elapsed"] - lines[-len(later) - 1]["elapsed"]) / len(later)
        work = sum(line["seconds"] for line in later) / len(later)
        print(
            f"| {count} | {run.seconds:.1f} s | {seconds:.3f} s | {seconds - work / count:.3f} s | {work:.3f} s |",
            flush=True,
        )
        outcomes.append(([line["fitness"] for line in lines], (folder / "model" / "model.safetensors").read_bytes()))
    print(f"The histories and the weights are {'the same' if outcomes[0] == outcomes[1] else 'DIFFERENT'}.")
