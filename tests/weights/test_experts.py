"""A rank's part of the experts has the stored values, in every dialect, whether their modules are joined or not."""

import pytest
import torch

from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.sharding import Shard
from oarlock.models.tensors import StackSpec
from oarlock.weights.formats.stacks import stack
from tests.support.checkpoints import moe_checkpoint, save_modules
from tests.weights.helpers import opened
from tests.weights.writers import WRITERS

MODULE, CONFIG = "model.layers.0.mlp.experts", {"model_type": "qwen3_moe"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (index % 5 > 0)) for index, name in enumerate(WRITERS)]
)
def test_a_part_of_every_held_expert_has_the_stored_values(tmp_path, name):
    """Slices are on the groups' grid and off it, and the second width ends in a short block."""
    generator, hidden = torch.Generator().manual_seed(0), 128
    for width, parts in ((256, [range(256), range(128, 256), range(88, 176)]), (192, [range(192)])):
        shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        written = {
            f"{MODULE}.{index}.{projection}": WRITERS[name](torch.randn(shape, generator=generator) * (1 + index))
            for index in range(3)
            for projection, shape in shapes.items()
        }
        save_modules(tmp_path, written, CONFIG)
        for part in parts:
            with opened(tmp_path) as source:
                runs = source.experts(StackSpec(MODULE, 3, hidden, width, range(1, 3), part))
                source.check_all_used()
            for index, projection in enumerate(shapes):
                values = torch.stack([written[f"{MODULE}.{expert}.{projection}"].values for expert in (1, 2)])
                want = values.narrow(2 if projection == "down_proj" else 1, part.start, len(part)).flatten(0, 1)
                got = torch.cat([run[index].weight.dequantize(torch.float32) for run in runs])
                torch.testing.assert_close(got, want, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    "name", ["awq-int4", "ct-fp8-dynamic", "ct-nvfp4", "ct-w4a16", "fp8-block", "gptq-int4", "modelopt-nvfp4"]
)
def test_the_usual_checkpoints_are_read_joined_and_stay_packed(name):
    width = 256 if name in ("ct-w4a16", "fp8-block") else 128
    with opened(moe_checkpoint(f"qwen3-moe-{name}")) as source:
        (run,) = source.experts(StackSpec(MODULE, 4, 128, width, range(4), range(width - 128, width)))
    assert stack([run.gate, run.up], 128, torch.bfloat16).weight.codes.shape[0] == 2 * 4 * 128


@pytest.mark.parametrize(
    ("experts", "width", "ranks", "sliced"),
    [
        (256, 2048, 8, True),
        (256, 2048, 6, False),
        (128, 1536, 4, True),
        (128, 1536, 8, False),
        (8, 14336, 3, True),
        (2, 80, 3, True),
    ],
)
def test_ranks_slice_wide_experts_and_deal_out_the_rest(experts, width, ranks, sliced):
    stacks = [ExpertsSpec(RouterSpec(experts, 1), width).stack(64, Shard(rank, ranks)) for rank in range(ranks)]
    split, whole = ([each.part for each in stacks], [each.held for each in stacks])[:: 1 if sliced else -1]
    assert [index for part in split for index in part] == list(range(width if sliced else experts))
    assert set(whole) == {range(experts if sliced else width)}
