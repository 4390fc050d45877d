"""Timing evomerge, always as a user runs it: a command in a process of its own."""

import json
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

EVOMERGE = [sys.executable, "-m", "evomerge"]
PROFILED = [sys.executable, "-P", Path(__file__).with_name("profiled.py")]


@dataclass
class Measured:
    seconds: float
    host_bytes: int  # the peak resident set, mapped files included
    gpu_bytes: int
    first_line: float | None  # when the watched file got its first line
    phases: dict[str, tuple[float, int]]  # the seconds and the peak resident set of each, by its title in the log


def run(command, log, watched=None, enough=None, before_stopping=lambda process, first_line: None):
    """Runs a command to its end, or until the watched file has enough lines."""
    began, host, gpu, first_line, lines = time.perf_counter(), 0, 0, None, 0
    with log.open("w") as output:
        process = psutil.Popen([str(part) for part in command], stdout=output, stderr=subprocess.STDOUT)
    phases, looked = {}, began
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            host = max(host, resident := process.memory_info().rss)
            title, before, looked = _phase(log), looked, time.perf_counter()
            seconds, peak = phases.get(title, (0, 0))
            phases[title] = seconds + looked - before, max(peak, resident)
        lines = watched.read_text().count("\n") if watched and watched.exists() else 0
        first_line = first_line or (time.perf_counter() - began if lines else None)
        if enough and lines >= enough:
            gpu = _gpu_bytes()
            before_stopping(process, first_line)
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
        time.sleep(0.02)
    if process.returncode and not (enough and lines >= enough):
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Measured(time.perf_counter() - began, host, gpu, first_line, phases)


def _phase(log):
    """A phase's title is a line that begins in lower case, and is no sentence and no count of progress."""
    titles = re.findall(r"^(?!.*/s, )([a-z].*\w)$", log.read_text(errors="replace"), re.M)
    return titles[-1] if titles else "imports"


def search(recipe, folder, options=(), enough=None, wants_profile=None):
    """Returns the run, and the median seconds of a candidate and of its merge.

    If `wants_profile(seconds until the first candidate, of a candidate, of its merge)` holds once there are enough
    candidates, the search goes on to write a profile beside its folder.
    """
    shutil.rmtree(folder, ignore_errors=True)
    history, medians = folder / "history.jsonl", []

    def measure_then_profile(process, first_line):
        medians.extend(_medians(history))
        if wants_profile and wants_profile(first_line, *medians):
            process.send_signal(signal.SIGUSR1)
            with suppress(psutil.TimeoutExpired):
                process.wait(60)
            if not (profile := folder.with_suffix(".profile")).exists():
                profile.write_text("The profiler failed:\n" + folder.with_suffix(".log").read_text()[-3000:])

    program = [*PROFILED, history, folder.with_suffix(".profile")] if wants_profile else EVOMERGE
    command = [*program, "search", recipe, "--out", folder, *options]
    measured = run(command, folder.with_suffix(".log"), history, enough, measure_then_profile)
    return measured, *(medians or _medians(history))


def _medians(history):
    """The first half of the candidates, which compile, are left out."""
    lines = [json.loads(line) for line in history.read_text().split("\n")[:-1]]
    warm = lines[len(lines) // 2 :]
    merges = [line["merge_seconds"] for line in warm if line["merge_seconds"] is not None]
    return statistics.median(line["seconds"] for line in warm), statistics.median(merges) if merges else None


def _gpu_bytes():
    """torch keeps what it has once needed, so the memory in use at the end is about the peak."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]) << 20
