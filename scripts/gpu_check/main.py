"""Runs all that must be seen on a GPU before a deadline, and saves each result as it comes."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

from gpu_check.commands import CheckFailed, Commands, OutOfTime
from gpu_check.specialists import compare_searches, made_up_tokenizer

ROOT = Path(__file__).parents[2]
STEPS = ("tests", "search", "benchmark")
PACKAGES = ("evomerge", "torch", "triton", "transformers", "lm_eval", "mergekit")
BYTES_OF_A_7B_MODEL = 15 * 10**9
DESCRIBE_GPU = """import torch
card = torch.cuda.get_device_properties(0)
print(f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")"""


def parse_arguments():
    parser = argparse.ArgumentParser("gpu-check", description="Checks evomerge on this machine's GPU.")
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run every step on the simulated GPU, at tiny size")
    add("--steps", nargs="+", choices=STEPS, default=STEPS)
    add("--out", type=Path, default=Path("gpu-check"), help="the folder for report.md and the logs")
    add("--minutes", type=float, default=8.5, help="whatever is unfinished by then is stopped")
    add("--size", choices=["135m", "1b", "7b"], help="of the benchmark's models; 7b where there is room, else 1b")
    return parser.parse_args()


class Report:
    """One Markdown file, written again after each result. It names no folder of this machine."""

    def __init__(self, path, heading, steps, hidden):
        self._path, self._heading, self._hidden, self._lock = path, heading, hidden, threading.Lock()
        self.outcomes, self._details = dict.fromkeys(steps, "not finished"), dict.fromkeys(steps, "")

    def update(self, step, outcome, details):
        with self._lock:
            self.outcomes[step], self._details[step] = outcome, details
            parts = [f"## {each}: {self.outcomes[each]}\n\n{self._details[each]}" for each in self.outcomes]
            self.text = "\n\n".join([self._heading, *parts]) + "\n"
            for folder, name in self._hidden.items():
                self.text = self.text.replace(str(folder), name)
            self._path.write_text(self.text)


def run_tests(commands):
    # In a rehearsal the tests start the simulated GPU themselves.
    options = ["--numprocesses", min(8, os.cpu_count())] if "pytest_xdist" in installed() else []
    command = ["-m", "pytest", ROOT / "tests", "-m", "gpu", "-q", "--tb=short", *options]
    return commands.run(command, simulated=False).strip().splitlines()[-1]


def run_benchmark(commands, arguments, scratch, show):
    with ExitStack() as stack:
        size, folders = "tiny" if arguments.rehearse else arguments.size or "7b", [scratch]
        if size == "7b" and _models_that_fit(scratch) < 5:  # the base, three sources, and room for a result
            if _models_that_fit(scratch) >= 3 and _models_that_fit(Path("/dev/shm")) >= 2:
                folders.append(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            else:
                size = arguments.size or "1b"
        made_up_tokenizer(1024 if arguments.rehearse else 49152).save_pretrained(scratch / "tokenizer")
        table = scratch / "benchmark.md"
        command = [ROOT / "scripts" / "benchmark", "--size", size, "--tokenizer", scratch / "tokenizer"]
        command += [
            "--folders",
            *folders,
            "--rows",
            "choice",
            "ties",
            "generation",
            "fit",
            "long_generation",
            "--out",
            table,
        ]
        command += ["--profile", "all", "--scale", 0.02] if arguments.rehearse else ["--profile", "misses"]
        command += ["--no-peer", "long_generation", *["choice", "generation"] * arguments.rehearse]

        def so_far():
            return f"Models of size {size}. " + (table.read_text() if table.exists() else "")

        commands.run(command, while_waiting=lambda: show(so_far()))
        return so_far()


def _models_that_fit(folder):
    return shutil.disk_usage(folder).free // BYTES_OF_A_7B_MODEL if folder.is_dir() else 0


def installed():
    return {each.name.lower().replace("-", "_"): each.version for each in distributions()}


def environment(rehearses):
    """Returns the variables of every command, and those that add the simulated GPU."""
    # transformers would otherwise fetch kernels for the peers from the Hub.
    plain = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "RAY_USAGE_STATS_ENABLED": "0"}
    if not rehearses:
        return plain, {}
    sys.path.append(str(ROOT / "tests"))
    import simulated_gpu

    return plain | {"CUDA_VISIBLE_DEVICES": ""}, simulated_gpu.environment()


def main():
    began, arguments = time.monotonic(), parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    variables = environment(arguments.rehearse)

    def commands(name):
        return Commands(arguments.out / f"{name}.log", began + 60 * arguments.minutes, *variables)

    try:
        card = commands("device").run(["-c", DESCRIBE_GPU]).strip().splitlines()[-1]
    except CheckFailed:
        sys.exit("torch sees no GPU. `scripts/gpu-check --rehearse` runs the check on a simulated one.")
    versions = json.dumps({"python": platform.python_version()} | {name: installed().get(name) for name in PACKAGES})
    with tempfile.TemporaryDirectory() as folder:
        scratch, hidden = Path(folder), {folder: "SCRATCH", ROOT: "CHECKOUT", Path.home(): "~"}
        report = Report(arguments.out / "report.md", f"# gpu-check\n\n{card}\n\n`{versions}`", arguments.steps, hidden)

        def run(step):
            shown, own, started = [""], commands(step), time.monotonic()

            def show(details):
                shown[0] = details
                report.update(step, "not finished", details)

            try:
                show("")
                if step == "tests":
                    details = run_tests(own)
                elif step == "search":
                    details = compare_searches(own, scratch / "search")
                else:
                    details = run_benchmark(own, arguments, scratch, show)
                outcome = "passed"
            except OutOfTime:
                outcome, details = "out of time", shown[0]
            except CheckFailed as error:
                outcome, details = "FAILED", f"{shown[0]}\n````\n{error}\n````"
            report.update(step, outcome, f"{details}\n\nThis step took {time.monotonic() - started:.0f} s.")
            print(f"{step}: {outcome}", file=sys.stderr, flush=True)

        with ThreadPoolExecutor() as threads:  # nothing in these is timed
            list(threads.map(run, [step for step in arguments.steps if step != "benchmark"]))
        if "benchmark" in arguments.steps:
            run("benchmark")
    print(f"{report.text}\nThis is saved as {arguments.out / 'report.md'}.")
    sys.exit(set(report.outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
