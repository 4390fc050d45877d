"""Any number of workers gives the search of one, whatever happens to them."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from parts import engine_of, run_model, sources_of
from test_engine import mixed_requests

import evomerge
from evomerge.engine.requests import LoglikelihoodRequest
from evomerge.runtime import sharding

STAGES = [
    {"name": "blend", "space": "parameters", "method": "dare_ties", "warm_start": 4, "candidates": 27, "population": 9},
    {"name": "route", "space": "data_flow", "warm_start": 2, "candidates": 20},
]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(sharding, "MIN_TOKENS", 20)
    monkeypatch.setattr(sharding, "MIN_SEQUENCES", 2)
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
            command = "".join(process.cmdline())
            found += [process] * (command.startswith("ray::_Actor") or command.endswith("local_workers"))
    return found


def test_two_workers_give_the_search_of_one_though_one_is_killed_and_one_hangs(outcome, monkeypatch, capsys):
    addresses = set()

    def meddle(generation):
        if (generation.stage, generation.number) == ("blend", 0):
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    addresses.update(each.laddr for each in process.net_connections() if each.status == "LISTEN")
            monkeypatch.setattr("evomerge.runtime.pool.HANG_SECONDS", 12)
            killed, stopped = workers()
            killed.kill()
            stopped.suspend()

    assert outcome("two", workers=2, meddle=meddle) == outcome("one")
    log = capsys.readouterr().err
    assert "A worker died" in log and "A worker hung" in log and not workers()
    assert not addresses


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
    shards = sharding.shards_wanted(models)
    assert models / 8 / (whole + -(-left * shards // 8) / shards) >= 0.85


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("models", [1, 9, 12])
def test_shards_hold_every_request_once_and_answer_alike_together_or_apart(planted, models):
    sources, asked = sources_of(planted, "a", dtype="bfloat16"), mixed_requests(12)
    engine, model = engine_of(sources, pass_tokens=64), sources.models["a"]
    plan = sharding.ShardPlan(models, asked, engine.plan)
    in_shards = [request for shard in plan.shards for request in shard]
    assert len(plan.shards) > 1 and len(in_shards) == len(asked) and [in_shards[p] for p in plan.places] == asked
    together = next(engine.run([model], plan.shards)).responses
    assert together == [response for shard in plan.shards for response in run_model(engine, model, shard)]
    for request, place, uncut in zip(asked, plan.places, run_model(engine, model, asked), strict=True):
        if isinstance(request, LoglikelihoodRequest):
            assert together[place].value == pytest.approx(uncut.value, rel=0.02, abs=0.05)
