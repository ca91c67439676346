"""Whichever rank fails, and whenever, the launcher gives that rank's reason."""

import psutil
import pytest
from safetensors.torch import load_file, save_file

from oarlock.core.errors import OarlockError
from oarlock.launch.failure import Evidence, Failure
from tests.driver.expect import status
from tests.support.checkpoints import write_tiny_llama


def test_a_checkpoint_that_a_rank_cannot_load_is_explained_in_one_line(serve, tmp_path):
    file = write_tiny_llama(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file)
    with pytest.raises(OarlockError, match=r"layers\.1\.mlp\.up_proj") as caught, serve(tmp_path, gpus=2):
        pass
    assert "\n" not in str(caught.value)


def test_a_killed_rank_is_blamed_and_not_the_one_that_misses_it(serve, tmp_path):
    write_tiny_llama(tmp_path, max_position_embeddings=8192)
    others = set(rank_processes())
    with pytest.raises(OarlockError, match="rank 1 died"), serve(tmp_path, gpus=2) as client:
        stream = client.stream(token_ids=[5], ignore_eos=True)
        next(stream)
        own = {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_ESTABLISHED}
        ranks = set(rank_processes()) - others
        assert len(ranks) == 2
        # Rank 0 is the one with a channel to the driver, so it has one more connection to this process.
        min(ranks, key=lambda rank: sum(each.raddr in own for each in rank.net_connections())).kill()
        with status("UNAVAILABLE"):
            list(stream)


def test_the_cause_sorts_before_its_consequences():
    lost = Failure(Evidence.LOST_PEER, "lost", when=1)
    cause, echo = Failure(Evidence.RAISED, "out of memory", when=2), Failure(Evidence.RAISED, "a reset", when=3)
    assert min(lost, echo, cause) == cause


def rank_processes():
    return [child for child in psutil.Process().children(recursive=True) if "ray::Rank" in child.name()]
