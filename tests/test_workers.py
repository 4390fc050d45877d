"""Any number of workers gives the search of one, whatever happens to them."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest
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
    monkeypatch.setattr(sharing, "LEAST_TOKENS", {"cpu": 20, "cuda": 20})
    monkeypatch.setattr(sharing, "LEAST_SEQUENCES", {"cpu": 2, "cuda": 2})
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
    addresses, commands = set(), set()

    def meddle(generation):
        if (generation.stage, generation.number) == ("blend", 0):
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    addresses.update(each.laddr for each in process.net_connections() if each.status == "LISTEN")
                    commands.add(" ".join(process.cmdline()))
            monkeypatch.setattr("evomerge.workers.pool.HANG_SECONDS", 8)
            killed, stopped = workers()
            killed.kill()
            stopped.suspend()

    assert outcome("two", workers=2, meddle=meddle) == outcome("one")
    log = capsys.readouterr().err
    assert "A worker died" in log and "A worker hung" in log and not workers()
    hosts = {ipaddress.ip_address(address.ip.removeprefix("::ffff:")) for address in addresses}
    assert hosts and all(host.is_loopback for host in hosts), addresses
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0" and 8265 not in {address.port for address in addresses}


def test_a_cluster_of_two_nodes(outcome):
    import ray

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
    start += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
    environment, homes = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}, set()
    with tempfile.TemporaryDirectory() as scratch:
        head = ["--head", f"--port={address.partition(':')[2]}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        nodes = []
        try:
            for role in (head, [f"--address={address}", "--min-worker-port=20000", "--max-worker-port=20999"]):
                nodes.append(
                    subprocess.Popen(
                        start + role,
                        env=environment,
                        cwd="/",
                        stdout=subprocess.PIPE,
                        text=True,
                        start_new_session=True,
                    )
                )
                assert any("--block" in line for line in nodes[-1].stdout)
            time.sleep(1)
            found = outcome("cluster", ray_address=address, meddle=lambda _: homes.update(w.ppid() for w in workers()))
        finally:
            for node in nodes:
                os.killpg(node.pid, signal.SIGKILL)
                node.wait()
    assert found == outcome("alone") and len(homes) == 2 and not ray.is_initialized()


@given(models=st.integers(1, 200))
def test_a_round_keeps_eight_devices_busy(models):
    whole, left = divmod(models, 8)
    pieces = sharing.pieces_wanted(models)
    assert models / 8 / (whole + -(-left * pieces // 8) / pieces) >= 0.85


@pytest.mark.parametrize("models", [1, 9, 12])
def test_pieces_hold_every_request_once_and_answer_alike_together_or_apart(planted, models):
    library, (likelihoods, generations) = library_of(planted, "a", dtype="bfloat16"), requests(12)
    engine = engine_of(library)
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
