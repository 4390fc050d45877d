"""Any number of workers gives the search of one, whatever happens to them."""

import ipaddress
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise

import psutil
import pytest
import ray  # noqa: F401  (as a notebook may have, before any search)
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import engine_of, library_of
from test_engine import requests

import evomerge
from evomerge.engine import sharing
from evomerge.engine.requests import Batch

STAGES = [
    {"name": "blend", "space": "parameters", "method": "dare_ties", "warm_start": 4, "candidates": 27, "population": 9},
    {"name": "route", "space": "data_flow", "warm_start": 2, "candidates": 20},
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_TOKENS", 20)
    monkeypatch.setattr(sharing, "LEAST_SEQUENCES", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def outcome(planted):
    recipe = tiny.write_recipe(planted, "ab", ["prose", "choice", "write"], stages=STAGES, output={"dtype": "bfloat16"})

    def run(out, **options):
        lines = []

        def note(generation):
            lines.extend((line["stage"], line["candidate"], line["fitness"]) for line in generation.candidates)
            options.get("meddle", lambda _: None)(generation)

        where = {key: value for key, value in options.items() if key != "meddle"}
        found = evomerge.search(recipe, planted / out, device="cpu", on_generation=note, **where)
        return lines, (found.model / "model.safetensors").read_bytes()

    return run


def workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith("ray::Worker")
    return found


def test_two_workers_give_the_search_of_one_though_one_is_killed_and_one_hangs(outcome, monkeypatch, capsys):
    addresses, usage = set(), set()

    def meddle(generation):
        if (generation.stage, generation.number) == ("blend", 0):
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    addresses.update(each.laddr for each in process.net_connections() if each.status == "LISTEN")
                    usage.add(process.environ().get("RAY_USAGE_STATS_ENABLED") if "gcs" in process.name() else "0")
            monkeypatch.setattr("evomerge.workers.pool.HANG_SECONDS", 12)
            killed, stopped = workers()
            killed.kill()
            stopped.suspend()

    assert outcome("two", workers=2, meddle=meddle) == outcome("one")
    log = capsys.readouterr().err
    assert "A worker died" in log and "A worker hung" in log and not workers()
    hosts = {ipaddress.ip_address(address.ip.removeprefix("::ffff:")) for address in addresses}
    assert hosts and all(host.is_loopback for host in hosts), addresses
    assert usage == {"0"} and 8265 not in {address.port for address in addresses}


def test_a_cluster_of_two_nodes_that_lack_the_task_files(planted, cli):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    recipe = tiny.write_recipe(planted, "ab", ["prose", "write"], stages=STAGES)
    assert (
        "cannot join Ray"
        in cli("search", recipe, "--out", planted / "run", "--ray-address", f"127.0.0.2:{port}", fails=True).err
    )
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        second = [f"--address=127.0.0.2:{port}", "--min-worker-port=20000", "--max-worker-port=20999"]
        for number, role in enumerate((head, second), 2):
            command = [*start, *role, f"--node-ip-address=127.0.0.{number}", "--object-store-memory=100000000"]
            node = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True)
            stack.callback(stop, stack.enter_context(node))
            assert any("--block" in line for line in node.stdout)
        command = [sys.executable, "-m", "evomerge", "search", recipe, "--out", planted / "run", "--device", "cpu"]
        process, homes = subprocess.Popen([*command, "--ray-address", f"127.0.0.2:{port}"], env=environment), set()
        while process.poll() is None:
            if (found := workers()) and not homes:
                (planted / "tasks").rename(planted / "hidden")
            with suppress(psutil.Error):
                homes.update(worker.ppid() for worker in found)
            time.sleep(0.5)
    assert process.returncode == 0 and len(homes) == 2
    (planted / "hidden").rename(planted / "tasks")
    cli("search", recipe, "--out", planted / "alone", "--device", "cpu")
    assert len({(planted / out / "model" / "model.safetensors").read_bytes() for out in ("run", "alone")}) == 1


def stop(node):
    for process in (*psutil.Process(node.pid).children(recursive=True), psutil.Process(node.pid)):
        with suppress(psutil.Error):
            process.kill()


@given(models=st.integers(1, 200))
def test_a_round_keeps_eight_devices_busy(models):
    whole, left = divmod(models, 8)
    pieces = sharing.pieces_wanted(models)
    assert models / 8 / (whole + -(-left * pieces // 8) / pieces) >= 0.85


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("models", [1, 9, 12])
def test_pieces_hold_every_request_once_and_answer_alike_together_or_apart(planted, models):
    library, (likelihoods, generations) = library_of(planted, "a", dtype="bfloat16"), requests(12)
    engine = engine_of(library, pass_tokens=64)
    shares = sharing.Shares(models, likelihoods, generations, engine.plan)
    pieces = shares.batch.pieces()
    assert len(pieces) > 1 and all(first <= second for first, second in pairwise(shares.batch.cuts))
    assert sorted(r for piece in pieces for r in piece.likelihoods) == sorted(likelihoods)
    together, apart = (
        next(engine.answer([library.result], shares.batch)),
        [next(engine.answer([library.result], p)) for p in pieces],
    )
    assert together.log_likelihoods.tolist() == [value for each in apart for value in each.log_likelihoods]
    assert together.completions == [text for each in apart for text in each.completions]
    uncut = next(engine.answer([library.result], Batch(likelihoods, generations)))
    torch.testing.assert_close(shares.as_asked(together).log_likelihoods, uncut.log_likelihoods, rtol=0.02, atol=0.05)
