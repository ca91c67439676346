import pytest

from oarlock.bench.shapes import write_shape
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.sharding import Shard
from oarlock.weights.sources.config import read_spec


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235),
        ("qwen3.5-35b-a3b", 35),
        ("gpt-oss-20b", 21),
        ("gpt-oss-120b", 117),
        ("gemma4-26b-a4b", 25.2),
        ("glm-4.7-flash", 30),
        ("minimax-m2", 230),
        ("deepseek-v3", 671),
    ],
)
def test_a_mixture_has_its_published_number_of_parameters(name, billions, tmp_path):
    spec = read_spec(write_shape(name, tmp_path))
    dense = sum(
        linear.outputs * linear.inputs
        for block in spec.all_blocks
        for linear in block.linears(spec.hidden, Shard()).values()
    )
    routed = sum(3 * block.router.experts * block.width * spec.hidden for block in spec.blocks(ExpertsSpec))
    vocabulary = spec.vocab_size * spec.hidden * (1 if spec.tied_head else 2)
    assert (dense + routed + vocabulary) / 1e9 == pytest.approx(billions, rel=0.015)
