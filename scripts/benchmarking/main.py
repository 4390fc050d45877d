"""The benchmark's rows, and its table."""

import argparse
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import yaml

from benchmarking import scaling

os.environ.update(TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
logging.disable(logging.WARNING)

METHODS = ("dare_ties", "ties", "dare_linear", "task_arithmetic", "linear")
# Each kind of work, and the batch size that lm-eval gets for it.
WORK = {"choice": 64, "few_shot": 8, "perplexity": 1, "generation": 250, "long_generation": 64}
ROWS = (*WORK, *METHODS[1:], "data_flow", "capped_choice", "capped_generation", "apply", "fit", "commands")
# Seconds at 7B on an H100, by row: until the first candidate, for a candidate, and for its merge.
TARGETS = {"choice": (45, 0.2, 0.04), "ties": (None, None, 0.06), "generation": (None, 2.6, None)}
FIT_TARGET = 180
MERGEKIT_YAML = [sys.executable, "-m", "mergekit.scripts.run_yaml"]


def parse_arguments():
    parser = argparse.ArgumentParser(description="Times evomerge beside mergekit and lm-eval.")
    add = parser.add_argument
    add("--size", default="135m", choices=["tiny", "135m", "1b", "7b"])
    add("--family", choices=["qwen3_5_text", "gemma4_text", "gpt_oss"], help="at about 135M, in place of Llama")
    add("--recipe", type=Path, help="time this one-stage recipe, or with `--rows commands` any recipe")
    add("--workers", type=int, help="with --recipe: time so many workers against one, at one thread each")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--no-peer", nargs="+", choices=ROWS, default=[], help="rows for which the peers would take too long")
    add("--scale", type=float, default=1.0, help="multiplies the numbers of documents")
    add("--max-memory", help="for all other rows, to stand in for a smaller card")
    add("--cap", default="24GB", help="--max-memory for the capped rows")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    add("--folders", nargs="+", type=Path, help="where to keep the models; by default a temporary folder")
    add("--task-path", type=Path, help="a folder of your own tasks")
    add("--task", action="append", default=[], metavar="WORK=TASK,...", help="use your tasks for this kind of work")
    add("--profile", choices=["misses", "all"], help="profile every row, or those that miss their 7B target")
    add("--out", type=Path, help="a file that gets the table again after each measurement")
    return parser.parse_args()


class Benchmark:
    def __init__(self, arguments, scratch):
        import torch

        self.arguments, self.scratch = arguments, scratch
        self.device = "cuda" if torch.cuda.device_count() else "cpu"
        self.repeats = 1 if arguments.size == "7b" else 2
        self.rows = []  # name, ours, floor, the peers' jobs, notes
        self.peer_seconds, self.profiles, self.failures = {}, {}, {}

    def apart(self, jobs):
        """Runs functions in a process of their own, which takes its GPU memory with it."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(_call, jobs)

    def random_models(self):
        from transformers import AutoTokenizer

        from benchmarking import hardware, workloads

        arguments, tokenizer = self.arguments, AutoTokenizer.from_pretrained(self.arguments.tokenizer)
        writing = (
            workloads.write_models,
            arguments.size,
            arguments.family,
            tokenizer,
            arguments.folders or [self.scratch],
            self.device,
        )
        self.models, self.ceilings = self.apart([writing, (hardware.ceilings, self.device, arguments.size == "tiny")])
        workloads.write_tasks(self.scratch / "tasks", tokenizer, arguments.scale)
        for row in arguments.rows:
            try:
                {"apply": partial(self.apply, None), "fit": self.fit, "commands": self.commands}.get(
                    row, self.candidate
                )(row)
            except RuntimeError as error:
                self.failures[row] = str(error)
                self.save()

    def candidate(self, row):
        from benchmarking import hardware, ours

        work = row.removeprefix("capped_") if row.removeprefix("capped_") in WORK else "choice"
        own = dict(each.split("=") for each in self.arguments.task).get(work)
        task_path, tasks = (
            (self.arguments.task_path.resolve(), own.split(",")) if own else (self.scratch / "tasks", [work])
        )
        method = row if row in METHODS else "dare_ties"
        stage = {"space": "data_flow"} if row == "data_flow" else {"space": "parameters", "method": method}
        stage |= {"name": "timed", "warm_start": False, "rank_by": "metric", "documents": "all", "candidates": 1000}
        base, *sources = self.models
        recipe = {
            "base": str(self.models[base]),
            "models": {name: str(self.models[name]) for name in sources},
            "fitness": {"task_path": str(task_path), "tasks": tasks, "holdout": 0},
            "stages": [stage],
        }
        path = self.scratch / f"{row}.yaml"
        path.write_text(yaml.safe_dump(recipe))
        limit = self.arguments.cap if row.startswith("capped") else self.arguments.max_memory
        options = ["--max-memory", limit] if limit else []
        enough = 2 if "generation" in work else (36 if self.device == "cuda" else 18 if row == "data_flow" else 6)
        options += ["--workers", 1]

        def wants_profile(*measured):
            pairs = zip(measured, TARGETS.get(row, ()), strict=False)
            return self.arguments.profile == "all" or any(
                found and target and found > target for found, target in pairs
            )

        folder = self.scratch / row
        run, seconds, merging = ours.search(path, folder, options, enough, self.arguments.profile and wants_profile)
        if folder.with_suffix(".profile").exists():
            self.profiles[row] = folder.with_suffix(".profile").read_text()
        merge_floor, score_floor = hardware.floors(path, *self.ceilings)
        peer_merge = ("merge_seconds", self.peer_config(method), self.device, self.repeats)
        peer_score = ("score_seconds", self.models[base], task_path, tasks, WORK[work], self.device, 2)
        if row in METHODS or row == "choice":
            self.add(row, f"{method} merge", merging, merge_floor, [peer_merge])
        if row not in METHODS:
            floor = None if row == "data_flow" or score_floor is None else merge_floor + score_floor
            notes = f"first candidate after {run.first_line:.0f} s; host {run.host_bytes / 1e9:.1f} GB"
            notes += f", GPU {run.gpu_bytes / 1e9:.1f} GB" * bool(run.gpu_bytes)
            log = folder.with_suffix(".log").read_text().splitlines()
            notes = "; ".join([notes, *(line for line in log if "slower" in line or "Out of memory" in line)])
            peers = [] if row.startswith("capped") else [peer_score] if row == "data_flow" else [peer_merge, peer_score]
            self.add(row, f"{row} candidate".replace("_", " "), seconds, floor, peers, notes)
            if merging and row in WORK:
                self.add(row, "its scoring alone", seconds - merging, score_floor, [peer_score])

    def prompts_recipe(self, holdout, **keys):
        """Writes a recipe with three tasks of prompts alone."""
        base, *sources = self.models
        tasks = [{"name": name, "data": f"tasks/{name}.jsonl", "prompt": "text", "teacher": name} for name in sources]
        recipe = {"base": str(self.models[base]), "models": {name: str(self.models[name]) for name in sources}}
        path = self.scratch / "prompts.yaml"
        path.write_text(yaml.safe_dump(recipe | {"fitness": {"tasks": tasks, "holdout": holdout}} | keys))
        return path

    def commands(self, row):
        from benchmarking.commands import time_commands

        options = ["--max-memory", self.arguments.max_memory] if self.arguments.max_memory else []
        recipe = self.arguments.recipe or self.prompts_recipe(holdout=0.2)
        for name, seconds, notes in time_commands(recipe, list(self.models.values())[1:], self.scratch, options):
            self.add(row, name, seconds, None, [], notes)

    def fit(self, row):
        """Times a search up to the end of its fit."""
        from benchmarking import ours

        stages = [{"name": "timed", "space": "parameters", "candidates": 1}]
        path, folder = self.prompts_recipe(holdout=0, stages=stages), self.scratch / row
        options = ["--max-memory", self.arguments.max_memory] if self.arguments.max_memory else []
        command = [*ours.EVOMERGE, "search", path, "--out", folder, "--workers", 1, *options]
        run = ours.run(command, folder.with_suffix(".log"), folder / "warm_start.jsonl", enough=1)
        notes = f"until the last gradient step; the target at 7B is {FIT_TARGET} s; host {run.host_bytes / 1e9:.1f} GB"
        outcome = [line for line in folder.with_suffix(".log").read_text().splitlines() if line.startswith("The fit")]
        self.add(row, "a fit", run.first_line, None, [], "; ".join([notes, *outcome]))

    def own_recipe(self):
        from benchmarking import ours
        from evomerge.checkpoint.loading import open_sources
        from evomerge.checkpoint.output import Output
        from evomerge.merge.devices import choose_device
        from evomerge.merge.export import export
        from evomerge.merge.materializer import Materializer
        from evomerge.merge.sources import Sources
        from evomerge.recipe.loading import open_recipe

        recipe = open_recipe(self.arguments.recipe).validated()
        self.models = {name: self.scratch / "models" / name for name in recipe.locations}
        for name, source in open_sources(recipe.locations, recipe.base).items():  # mergekit wants full checkpoints
            alone, materializer = Sources({name: source}, Output()), Materializer(choose_device("cpu"), source.dtype)
            export(alone, alone.models[name], materializer, self.models[name])
        if self.arguments.rows == ["commands"]:
            return self.commands("commands")
        run, seconds, merging = ours.search(self.arguments.recipe, self.scratch / "run")
        tasks, method = [task.name for task in recipe.fitness.tasks], recipe.resolved_stages()[0].method
        peers = [
            ("merge_seconds", self.peer_config(method), self.device, 2),
            ("score_seconds", self.scratch / "run" / "model", recipe.fitness.task_path, tasks, 64, self.device, 2),
        ]
        self.add("choice", "candidate", seconds, None, peers, f"first candidate after {run.first_line:.0f} s")
        self.add("choice", "its scoring alone", seconds - (merging or 0), None, peers[1:])
        self.add("choice", "whole run", run.seconds, None, [], f"host {run.host_bytes / 1e9:.1f} GB")
        self.apply(self.scratch / "run" / "merge.yaml", "apply", method)

    def apply(self, merge, row, method="dare_ties"):
        """With no `merge`, both tools get mergekit's config."""
        from benchmarking import ours

        def run(command):
            measured = ours.run(command, self.scratch / "apply.log")
            shutil.rmtree(out)
            return measured

        out, config = self.scratch / "applied", self.scratch / "mergekit.yaml"
        config.write_text(yaml.safe_dump(self.peer_config(method)))
        our_run = run([*ours.EVOMERGE, "apply", merge or config, "--out", out])
        notes, peer = f"host {our_run.host_bytes / 1e9:.2f} GB", []
        if self.has_peer(row):
            peer_run = run([*MERGEKIT_YAML, config, out, *["--cuda"] * (self.device == "cuda")])
            notes, peer = f"{notes} against {peer_run.host_bytes / 1e9:.2f} GB", [peer_run.seconds]
        self.add(row, "apply, as a process", our_run.seconds, None, peer, notes)

    def peer_config(self, method):
        base, *sources = map(str, self.models.values())
        parameters = {"weight": 0.5} | ({"density": 0.5} if method in METHODS[:3] else {})
        config = {"merge_method": method, "models": [{"model": path, "parameters": parameters} for path in sources]}
        return config | {"dtype": "bfloat16"} | ({} if method == "linear" else {"base_model": base})

    def add(self, row, name, seconds, floor, peers, notes=""):
        print(f"[{time.strftime('%X')}] {name}: {_seconds(seconds)}; {notes}", file=sys.stderr, flush=True)
        self.rows.append((name, seconds, floor, [] if row in self.arguments.no_peer else peers, notes))
        self.save()

    def has_peer(self, row):
        return row not in self.arguments.no_peer and find_spec("mergekit") is not None

    def time_peers(self):
        jobs = {repr(job): job for row in self.rows for job in row[3] if isinstance(job, tuple)}
        jobs = {key: job for key, job in jobs.items() if job[0] != "merge_seconds" or find_spec("mergekit")}
        for key, seconds in zip(jobs, self.apart([(_peer, *job) for job in jobs.values()]), strict=True):
            self.peer_seconds[key] = seconds
            self.save()

    def save(self):
        if self.arguments.out:
            self.arguments.out.write_text(self.table())

    def table(self):
        import torch
        import transformers

        from benchmarking import hardware

        lines = [
            f"{hardware.describe(self.device)}; torch {torch.__version__}, transformers {transformers.__version__}"
        ]
        lines += ["", "| work | evomerge | floor | peers | times faster | notes |", "| --- " * 6 + "|"]
        for name, seconds, floor, peers, notes in self.rows:
            parts = [self.peer_seconds.get(repr(job)) if isinstance(job, tuple) else job for job in peers]
            parts = parts if all(parts) else []
            ratio = f"{sum(parts) / seconds:.1f}" if parts and seconds else ""
            cells = name, _seconds(seconds), _seconds(floor), " + ".join(map(_seconds, parts)), ratio, notes
            lines.append(f"| {' | '.join(cells)} |")
        if not find_spec("mergekit"):
            lines.append("\nmergekit is not timed, because it is not installed.")
        lines += [f"\n`{row}` failed:\n\n```\n{error}\n```" for row, error in self.failures.items()]
        lines += [f"\nThe profile of `{row}`:\n\n```\n{profile}\n```" for row, profile in self.profiles.items()]
        return "\n".join(lines)


def _call(job):
    return job[0](*job[1:])


def _peer(name, *arguments):
    from benchmarking import peers

    return getattr(peers, name)(*arguments)


def _seconds(value):
    return "" if value is None else f"{value:.3g} s"


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.workers:
            return scaling.compare(arguments.recipe, arguments.workers, Path(scratch))
        benchmark = Benchmark(arguments, Path(scratch))
        benchmark.own_recipe() if arguments.recipe else benchmark.random_models()
        benchmark.time_peers()
        print(benchmark.table())
    sys.exit(bool(benchmark.failures))
