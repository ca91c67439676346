"""Placement on GPUs that Ray is told are there. Nothing runs on them, so no GPU is needed."""

import asyncio
import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.launch.ray.cluster import embedded_ray
from tests.serving.expect import eventually


async def try_placements(cluster):
    import ray

    from oarlock.launch.ray import group, placement

    async def place(**settings):
        async with group.RankGroup(Settings(model="", **settings), cluster) as ranks:
            try:
                await ranks.place(with_all_replicas=True)
            except StartupError as error:
                return str(error)
            placements = [await actor.placement.remote() for actor in ranks._actors]
            assert ranks.devices == [f"cuda:{placement.gpu}" for placement in placements]
            return ranks.devices

    seen = {"all": await place(gpus=3), "too many": await place(gpus=4), "shared": await place(gpus=2, share_gpu=True)}
    seen["too many replicas"] = await place(gpus=2, replicas=2)
    strategy = group.PlacementGroupSchedulingStrategy
    with patch.object(group, "PlacementGroupSchedulingStrategy", lambda bundles, index: strategy(bundles, 2 - index)):
        seen["reversed"] = await place(gpus=3)
    eventually(lambda: ray.available_resources().get("GPU") == 3)
    async with group.RankGroup(Settings(model=""), cluster) as other:
        await other.place()
        placement.PLACEMENT_SECONDS = 1
        seen["busy"] = await place(gpus=3)
    eventually(lambda: {entry["state"] for entry in ray.util.placement_group_table().values()} == {"REMOVED"})
    return seen


@pytest.fixture(scope="module")
def seen(pytestconfig):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "7,3,1", "RAY_OVERRIDE_RESOURCES": '{"GPU": 3}'}
    command = [sys.executable, "-m", "tests.launch.test_placement"]
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    return json.loads(output.splitlines()[-1])


def test_each_rank_gets_its_own_listed_gpu_in_order(seen):
    assert seen["all"] == seen["reversed"] == ["cuda:0", "cuda:1", "cuda:2"]


def test_sharing_ranks_get_the_same_gpu(seen):
    first, second = seen["shared"]
    assert first == second != "cpu"


def test_too_few_gpus_fail_with_both_counts(seen):
    assert seen["too many"].startswith("not enough GPUs: 4 asked for")
    assert seen["too many replicas"].startswith("not enough GPUs: 4 asked for")
    assert seen["busy"] == "not enough GPUs: 3 asked for, 2 free"


if __name__ == "__main__":
    with embedded_ray(workers=3) as own:
        result = asyncio.run(try_placements(own))
    print(json.dumps(result))
