"""Timing every command, and each phase of a search, with their peak memory."""

import re
import shutil

from benchmarking import ours


def time_commands(recipe, models, scratch, options):
    """Yields a name, the seconds and a note for each command on this recipe, and for each phase of its search."""
    folder, log, out = scratch / "commands", scratch / "command.log", scratch / "out"

    def row(name, *arguments):
        measured = ours.run([*ours.EVOMERGE, *arguments], log)
        shutil.rmtree(out, ignore_errors=True)
        return measured, (f"`{name}`", measured.seconds, _memory(measured.host_bytes))

    yield row("schema", "schema")[1]
    yield row("init", "init", *models, "--out", scratch / "new.yaml")[1]
    yield row("check", "check", recipe, *options)[1]
    predicted = re.search(r"peak at about ([\d.]+ GB)", log.read_text())
    search, (name, seconds, note) = row("search", "search", recipe, "--out", folder, *options)
    yield name, seconds, note + (f"; `check` said {predicted[1]}" if predicted else "")
    for title, (seconds, host_bytes) in search.phases.items():
        yield f"of which {title}", seconds, _memory(host_bytes)
    yield row("search, once it has finished", "search", recipe, "--out", folder, *options)[1]
    yield row("report", "report", folder)[1]
    yield row("apply", "apply", folder, "--out", out)[1]
    yield row("ask", "ask", folder, "Message:", *options)[1]
    yield row("eval", "eval", recipe, folder / "model", "--holdout", *options)[1]


def _memory(host_bytes):
    return f"host {host_bytes / 1e9:.2f} GB"
