"""A short run of scripts/soak.py, with a pool small enough that requests are preempted."""

import subprocess
import sys

import pytest

from scripts.soak import SAMPLES, report_memory
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama


def test_any_growth_of_gpu_memory_after_the_first_quarter_counts():
    quarter = SAMPLES // 4
    early, late = ([0] * count + [2 << 20] * (SAMPLES - count) for count in (quarter, 3 * quarter))
    memory = {("rank 0", "GPU"): early, ("rank 1", "GPU"): late, ("rank 1", "host"): late}
    assert report_memory(memory) == ["the GPU memory of rank 1 grew"]


@pytest.mark.full
def test_mixed_cancelled_and_invalid_requests_leave_nothing_behind(pytestconfig, tmp_path, device):
    write_adapter(tmp_path / "adapter", write_tiny_llama(tmp_path))
    flags = f"--minutes=0.5 --device={device} --gpus=2 --share-gpu --kv-tokens=512 --max-streams=8"
    command = [sys.executable, pytestconfig.rootpath / "scripts/soak.py", tmp_path, f"--lora=a={tmp_path}/adapter"]
    finished = subprocess.run([*command, *flags.split()], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    for status in ("OK", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT"):
        assert status in finished.stdout
