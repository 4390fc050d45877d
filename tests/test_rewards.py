"""A user's function as the metric, and the example judge against a server on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny

from evomerge.errors import InputError
from evomerge.fitness import reward
from evomerge.runtime.sqlite_cache import SqliteCache

JUDGE = Path(__file__).parent.parent / "recipes" / "judge" / "judge.py"
REWARD = """
import json, pathlib

def vowels(documents, responses):
    log = pathlib.Path(__file__).with_name("asked.jsonl")
    if log.with_name("outage").exists() and log.exists() and log.read_text().count("\\n") > 150:
        raise ConnectionError("the judge is down")
    with log.open("a") as file:
        file.writelines(json.dumps([row["text"], text]) + "\\n" for row, text in zip(documents, responses))
    return [sum(map(text.count, "aeiou")) / 8 for text in responses]
"""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(reward, "RETRY_DELAYS", (0, 0, 0))


def test_a_failing_reward_stops_the_run_which_resumes_without_asking_twice(planted, search, cli):
    (planted / "reward.py").write_text(REWARD)
    (planted / "x.json").write_text(json.dumps(tiny.random_rows(60)))
    task = {
        "name": "own",
        "data": "x.json",
        "prompt": "text",
        "reward": "reward.py:vowels",
        "generation": {"max_gen_toks": 8},
    }
    stage = {"name": "blend", "space": "parameters", "warm_start": 5, "candidates": 24}
    recipe = tiny.write_recipe(planted, "ab", [task], stages=[stage])
    undisturbed = search(recipe, out="undisturbed")
    (planted / "asked.jsonl").unlink()

    (planted / "outage").touch()
    assert "keeps failing" in cli("search", recipe, "--out", planted / "run", fails=True).err
    (planted / "outage").unlink()
    resumed, asked = search(recipe), (planted / "asked.jsonl").read_text().splitlines()
    assert resumed.weights == undisturbed.weights
    assert [line["fitness"] for line in resumed.history] == [line["fitness"] for line in undisturbed.history]
    search(recipe)
    assert (planted / "asked.jsonl").read_text().splitlines() == asked


@pytest.mark.parametrize("returned", ["[1.0]", "[1.0, None]", "[1.0, float('nan')]"])
def test_what_is_not_a_number_for_each_response_never_counts(tmp_path, returned):
    (tmp_path / "bad.py").write_text(f"def bad(documents, responses):\n    return {returned}")
    with pytest.raises(InputError, match="keeps failing"):
        reward.Reward(tmp_path / "bad.py", "bad")([{}, {}], ["a", "b"], SqliteCache())


@pytest.fixture
def mishaps(monkeypatch):
    """Starts a judge that marks by length, after going wrong in each way that the test lists."""
    waiting, over = [], threading.Event()

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mishap = waiting.pop(0) if waiting else None
            if mishap == "timeout":
                return over.wait(10)
            if mishap == "error" or self.headers["Authorization"] != "Bearer hush":
                return self.send_error(500)
            mark = "who knows" if mishap else str(len(json.loads(asked["messages"][-1]["content"])["answer"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": mark}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        for name, value in {"URL": url, "MODEL": "m", "KEY": "hush", "TIMEOUT": "1"}.items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        monkeypatch.setenv("no_proxy", "*")
        yield waiting
        over.set()
        server.shutdown()


def test_the_example_judge_outlasts_errors_and_timeouts(mishaps):
    judge = reward.Reward(JUDGE, "judge")
    mishaps += ["error", "timeout", "nonsense"]
    assert judge([{"question": "?"}], ["abc"], SqliteCache()) == [0.3]
    assert judge([{"question": "?"}] * 2, ["a", "a" * 10], SqliteCache()) == [0.1, 1.0]
    mishaps += ["error"] * 4
    with pytest.raises(InputError, match="HTTP Error 500") as failure:
        judge([{"question": "?"}], ["abc"], SqliteCache())
    assert "hush" not in str(failure.value)
