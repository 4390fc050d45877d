"""What users have stored keeps its meaning. If one of these fails, change the code and not the hash."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from parts import sources_of
from test_engine import requests

from evomerge.engine.requests import Completion, Loglikelihood
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.result_cache import ResultCache

STORED = Path(__file__).parent / "format_1"
HASHES = {
    "merge.yaml": "0ee4e209e7b9822e2edfa88f410ad83848ed1d293bbce39af713fe8d03eca0df",
    "run": "8d7dc3fadb7408e4716795422d1eaf66d368ff0eb453e990e1b916301f2bcde1",
}


@pytest.mark.parametrize("saved", HASHES)
def test_format_1_builds_the_same_bytes(tmp_path, cli, saved):
    cli("apply", STORED / saved, "--out", tmp_path / "out")
    assert hashlib.sha256((tmp_path / "out" / "model.safetensors").read_bytes()).hexdigest() == HASHES[saved]
    assert tiny.load(tmp_path / "out").config.num_hidden_layers == (2 if saved == "run" else 4)


def test_a_run_folder_of_format_1_is_reported(tmp_path, cli):
    cli("report", shutil.copytree(STORED / "run", tmp_path / "run"))
    summary = json.loads((STORED / "run" / "result.json").read_text())["summary"]
    assert summary in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def test_a_cached_output_of_format_1_is_read(planted):
    """Such an entry holds the sums, the greedy flags and the completions as three lists."""
    sources, asked = sources_of(planted, "a"), [*requests(2)[0], *requests(1)[1]]
    entry = [1.5, [[-3.5, math.nan], [True, False], [["abc", True], None], 0.25, 0.125]]
    cache = ResultCache(SimpleNamespace(), ModelCodec(sources), SimpleNamespace(get=lambda _: entry), WorkClock())
    (output,) = cache.outputs([sources.models["a"]], asked)
    assert output == ([Loglikelihood(-3.5, True), None, Completion("abc", True), None], 0.25, 0.125)


def test_a_later_format_is_refused(tmp_path, cli):
    (tmp_path / "merge.yaml").write_text((STORED / "merge.yaml").read_text().replace("format: 1", "format: 3"))
    assert "it has format 3" in cli("apply", tmp_path, "--out", tmp_path / "out", fails=True).err
