"""Runs `evomerge search` so that it can be asked for a profile, without a second start-up.

Usage: profiled.py HISTORY PROFILE search ... On SIGUSR1 it profiles a few seconds more, writes PROFILE and exits.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

SAMPLE_SECONDS, PROFILE_SECONDS, PATIENCE_SECONDS, ROWS = 0.05, 1, 25, 14


def sample_start_up(history, seconds):
    """Counts the time spent in each of evomerge's functions until the first candidate has been scored."""
    last = time.perf_counter()
    while not (history.exists() and history.stat().st_size):
        time.sleep(SAMPLE_SECONDS)
        frame = sys._current_frames()[threading.main_thread().ident]
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("evomerge."):
            frame = frame.f_back
        seconds[f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"] += -last + (last := time.perf_counter())


def profile_then_exit(path, start_up):
    import torch

    def finish(*_):
        profiler.stop()
        lines = ["Until the first candidate:", *(f"{s:8.1f} s  {name}" for name, s in start_up.most_common(ROWS))]
        operators = profiler.key_averages()
        for title, key in (("device", "self_device_time_total"), ("host", "self_cpu_time_total")):
            lines.append(f"\nOn the {title}, in {PROFILE_SECONDS} s of candidates:")
            for each in sorted(operators, key=lambda each: -getattr(each, key))[:ROWS]:
                lines.append(f"{getattr(each, key) / 1e6:8.3f} s {each.count:7} calls  {each.key[:90]}")
        path.write_text("\n".join(lines))
        os._exit(0)

    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)  # the log then shows where the profiler hung
    profiler = torch.profiler.profile()
    profiler.start()
    signal.signal(signal.SIGALRM, finish)
    signal.alarm(PROFILE_SECONDS)


def main():
    history, path, start_up = Path(sys.argv.pop(1)), Path(sys.argv.pop(1)), Counter()
    threading.Thread(target=sample_start_up, args=(history, start_up), daemon=True).start()
    signal.signal(signal.SIGUSR1, lambda *_: profile_then_exit(path, start_up))
    from evomerge.cli import main

    main()


if __name__ == "__main__":
    main()
