"""Timing evomerge, always as a user runs it: a command in a process of its own."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

EVOMERGE = [sys.executable, "-m", "evomerge"]


@dataclass
class Measured:
    seconds: float
    host_bytes: int  # the peak resident set, mapped files included
    gpu_bytes: int
    first_line: float | None  # when the watched file got its first line


def run(command, log, watched=None, enough=None):
    """Runs a command to its end, or until the watched file has enough lines."""
    began, host, gpu, first_line, lines = time.perf_counter(), 0, 0, None, 0
    with log.open("w") as output:
        process = psutil.Popen([str(part) for part in command], stdout=output, stderr=subprocess.STDOUT)
    while process.poll() is None:
        host = max(host, process.memory_info().rss)
        lines = watched.read_text().count("\n") if watched and watched.exists() else 0
        first_line = first_line or (time.perf_counter() - began if lines else None)
        if enough and lines >= enough:
            gpu = _gpu_bytes()
            process.kill()
            process.wait()
        time.sleep(0.02)
    if process.returncode and not (enough and lines >= enough):
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Measured(time.perf_counter() - began, host, gpu, first_line)


def search(recipe, folder, options=(), enough=None):
    """The run, and the median line of its history by time. The first candidates, which compile, are left out."""
    shutil.rmtree(folder, ignore_errors=True)
    history = folder / "history.jsonl"
    measured = run(
        [*EVOMERGE, "search", recipe, "--out", folder, *options], folder.with_suffix(".log"), history, enough
    )
    lines = [json.loads(line) for line in history.read_text().splitlines()]
    warm = lines[len(lines) // 2 :]
    merges = [line["merge_seconds"] for line in warm if line["merge_seconds"] is not None]
    return measured, statistics.median(line["seconds"] for line in warm), statistics.median(merges) if merges else None


def _gpu_bytes():
    """torch keeps what it has once needed, so the memory in use at the end is about the peak."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]) << 20
