import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import write_tiny_llama


@pytest.mark.full
def test_the_command_times_a_checkpoint_with_an_adapter_and_writes_json(tmp_path):
    model, report = write_tiny_llama(tmp_path / "model"), tmp_path / "bench.json"
    flags = ["--only", "step", "first-token", "--streams", "2", "--lora-rank=4", "--serve=--device cpu"]
    command = [sys.executable, "-m", "oarlock", "bench", model, *flags, "--json", report]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    figures = {figure["case"]: figure for figure in json.loads(report.read_text())["figures"]}
    assert figures["step, 2 streams, 128 in"]["terabytes_per_second"] is not None
    assert figures["first-token, 1 stream, 128 in"]["value"] > 0
    assert "2048 in" in printed and "does not fit" in printed
