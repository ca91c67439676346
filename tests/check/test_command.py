import os
import subprocess
import sys
from multiprocessing import Pipe

import pytest

from oarlock.check.command import findings
from oarlock.check.reports import Done, Finding, Stage

FAULTS = """
from oarlock.comm.collectives import Collectives

copy, all_reduce = Collectives.copy, Collectives.all_reduce

def lossy_copy(self, tensor, source, target):
    copy(self, tensor, source, target)
    if (source, target, self.shard.rank) == (1, 0, 0):
        tensor[5] += 1

def lossy_all_reduce(self, tensor):
    all_reduce(self, tensor)
    if self.shard.rank == 1 and tensor.is_floating_point():
        tensor[0] += 1

Collectives.copy, Collectives.all_reduce = lossy_copy, lossy_all_reduce
"""


def check(*flags, **environment):
    command = [sys.executable, "-m", "oarlock", "check", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_sound_machine_passes(device):
    finished = check("--gpus=2", f"--device={device}", "--share-gpu")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for kind in ("nccl", "peer") if device == "cuda" else ("gloo",):
        assert f"{kind}: sums are exact" in finished.stdout


@pytest.mark.full
def test_a_lossy_link_and_wrong_sums_are_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    finished = check("--gpus=2", "--device=cpu", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    failures = [line for line in finished.stdout.splitlines() if line.startswith("FAILED")]
    assert finished.returncode == 1 and "sums are exact" not in finished.stdout
    for said in ("the link from rank 1 to rank 0 changed 1 of", "all-reduce gave rank 1", "rank 1 gets other logits"):
        assert any(said in line for line in failures)
    assert not any("from rank 0 to rank 1" in line for line in failures)


def test_more_gpus_than_are_visible_are_refused():
    finished = check("--gpus=2", "--device=cuda", CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 1 and "0 of 2 GPUs are visible" in finished.stderr


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (lambda pipe: None, "GPU 1 hung for 0.05 s while connecting"),
        (lambda pipe: pipe.close(), "GPU 1 stopped while connecting: its process died"),
        (lambda pipe: pipe.send(Done("out of memory")), "GPU 1 stopped while connecting: out of memory"),
    ],
)
def test_the_rank_that_stops_is_named_with_its_stage(ending, said):
    readers, writers = zip(*(Pipe(duplex=False) for _ in range(3)), strict=True)
    for rank, writer in enumerate(writers):
        writer.send(Stage("connecting", "a cable"))
        if rank != 1:
            writer.send(Stage("adding", "another driver"))
    ending(writers[1])
    assert list(findings(readers, ["GPU 0", "GPU 1", "GPU 2"], 0.05)) == [Finding(said, "a cable")]
