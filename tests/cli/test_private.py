"""Servers with one caller: oarlock.serve and oarlock batch."""

import json
import subprocess
import sys

import psutil
import pytest

import oarlock
from oarlock.core.errors import StartupError
from tests.cli.process import is_running
from tests.cli.process import oarlock as command
from tests.serving.expect import eventually

PROGRAM = """
import os, signal, sys, time
import oarlock

def state():
    return dict(os.environ), [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]

before = state()
with oarlock.serve(sys.argv[1], device="cpu", kv_tokens=512, max_streams=2) as client:
    results = client.generate(["The capital of France is", "The capital of Italy is"], max_tokens=1, temperature=0)
    print([each.text for each in results], state() == before, {"ray", "torch"} & set(sys.modules), flush=True)
    if sys.argv[2] == "stay":
        time.sleep(600)
    input()
"""


@pytest.mark.parametrize("end", ["leave", pytest.param("stay", marks=pytest.mark.full)])
def test_a_private_server_changes_nothing_in_its_caller_and_ends_with_it(smol_folder, end):
    arguments = [sys.executable, "-c", PROGRAM, smol_folder, end]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        try:
            assert caller.stdout.readline() == "[' Paris', ' the'] True set()\n"
            children = psutil.Process(caller.pid).children(recursive=True)
            if end == "leave":
                assert caller.communicate("\n", 60)[0] == "" and caller.returncode == 0
        finally:
            caller.kill()
    eventually(lambda: not any(map(is_running, children)), seconds=60)


def test_a_private_server_that_cannot_start_says_why(tmp_path):
    for error, words, settings in [
        (TypeError, "gpu, host", {"gpu": 2, "host": "0.0.0.0"}),
        (StartupError, "gpus", {"gpus": 0}),
        (StartupError, "config.json", {}),
    ]:
        with pytest.raises(error, match=words), oarlock.serve(tmp_path, **settings):
            pass


@pytest.mark.full
def test_the_batch_command_runs_what_is_left(smol_folder, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}) + "\nnonsense\n")
    for loads in (True, False):
        ended = command("batch", smol_folder, source, target, "--device=cpu", "--kv-tokens=512", "--max-streams=2")
        assert ended.returncode == 0 and "2 of 2 lines" in ended.stderr and ("Requests" in ended.stderr) == loads
        bad, good = map(json.loads, target.read_text().splitlines())
        assert good["response"]["body"]["choices"][0]["text"] == " Paris" and "line 2" in bad["error"]["message"]
