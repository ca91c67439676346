"""What every block spec must get right, checked on every family."""

from unittest.mock import MagicMock

import pytest
import torch

from oarlock.kernels.operands import Activations, DeferredNorm
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.layers.loader import make_norm
from oarlock.models.layers.residual import InputNorm, PendingMatmul, PostNorm, ReduceAddNorm, plain_values
from oarlock.models.sharding import Shard
from oarlock.models.spec import HEAD, layer_prefix
from tests.models.test_family_configs import spec_of, transformers_config
from tests.support.families import FAMILIES, auto_model

NORM = make_norm(torch.ones(8), 1e-5)


def listed_shapes(spec):
    shapes = {vector.name: (vector.length,) for vector in spec.vectors().values()}
    for index, layer in enumerate(spec.layers):
        for block in layer:
            vectors = block.vectors(spec.hidden, Shard()).values()
            shapes |= {layer_prefix(index) + vector.name: (vector.length, *vector.shape) for vector in vectors}
    return shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_spec_lists_exactly_the_tensors_of_transformers(tmp_path, family):
    spec = spec_of(tmp_path, FAMILIES[family])
    with torch.device("meta"):
        body = auto_model(family).from_config(transformers_config(FAMILIES[family])).get_decoder()
    theirs = {f"model.{name}": tuple(tensor.shape) for name, tensor in body.state_dict().items()}
    ours = listed_shapes(spec)
    for name, linear in spec.modules.items():
        rows = linear.outputs
        if linear.fused and f"{linear.fused.name}.weight" in theirs:
            name, rows = linear.fused.name, linear.fused.fused_rows
        ours[f"{name}.weight"] = (rows, linear.inputs)
        if linear.bias:
            ours[f"{name}.bias"] = (rows,)
    del ours[f"{HEAD}.weight"]
    assert ours == theirs
    in_layers = [shape for name, shape in theirs.items() if ".layers." in name and len(shape) == 2]
    on_states = sum(3 * each.value_heads * each.key_dim * each.value_dim for each in spec.blocks(DeltaNetSpec))
    windowed = [each for each in spec.blocks(AttentionSpec) if not each.cost(spec.hidden).context_macs]
    on_windows = sum(each.window * each.query_heads * (each.key_dim + each.value_dim) for each in windowed)
    assert spec.cost.token_macs - on_states - on_windows == sum(rows * columns for rows, columns in in_layers)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_ranks_hold_every_row_and_sum_each_column_once(tmp_path, family, ranks):
    spec = spec_of(tmp_path, FAMILIES[family])
    for block in spec.all_blocks:
        shards = [block.linears(spec.hidden, Shard(rank, ranks)) for rank in range(ranks)]
        for role, whole in shards[0].items():
            parts = [shard[role] for shard in shards]
            if block.replicated:
                assert all(part.rows is None and part.columns is None for part in parts)
            elif whole.columns is None:
                assert {row for part in parts for row in part.rows} == set(range(whole.outputs))
            else:
                assert [column for part in parts for column in part.columns] == list(range(whole.inputs))


def test_a_layer_that_shares_keys_has_no_cache(tmp_path):
    spec = spec_of(tmp_path, FAMILIES["gemma4-multimodal"])
    owners = [layer[0] for layer in spec.layers[:3]]
    caches = spec.caches(Shard(), itemsize=2).values()
    assert [cache.window for cache in caches] == [each.window for each in owners]
    assert [cache.token_bytes for cache in caches] == [4 * each.kv_heads * each.key_dim for each in owners]


def after_block(next_norm, output, ranks=1):
    """The context that `ReduceAddNorm` worked in."""
    context = MagicMock(shard=Shard(0, ranks))
    context.ops.peer_tokens = 0
    ReduceAddNorm(context, False, PostNorm(), next_norm)(output, torch.zeros(1, 8), StepShape(1))
    return context


def test_a_norm_is_deferred_only_for_a_block_that_asks():
    pending = PendingMatmul(Activations(torch.zeros(1, 8)), MagicMock())
    assert after_block(InputNorm(NORM, deferrable=True), pending).ops.matmul_add_norm.called
    ops = after_block(InputNorm(NORM), pending).ops
    assert ops.add_norm.called and not ops.matmul_add_norm.called


def test_a_block_may_sum_its_own_output_before_the_one_all_reduce():
    summed = torch.ones(1, 8)
    context = after_block(InputNorm(NORM, deferrable=True), summed, ranks=2)
    context.collectives.all_reduce.assert_called_once_with(summed)
    assert context.ops.add_norm.call_args.args[1].delta is summed


def test_only_a_matmul_can_read_a_deferred_or_permuted_input():
    x = torch.zeros(1, 8)
    assert plain_values(Activations(x)) is x
    for unfinished in (DeferredNorm(Activations(x), x, NORM), Activations(x, ordered=True)):
        with pytest.raises(TypeError, match="only a matmul"):
            plain_values(unfinished)
