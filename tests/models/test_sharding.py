import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from oarlock.core.errors import StartupError
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.checks import check_rank_count
from oarlock.models.rope import RopeSpec
from oarlock.models.sharding import Shard
from oarlock.models.spec import ModelSpec

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
rank_counts = st.integers(1, 16)
widths = st.integers(1, 2500) | st.integers(1, 300_000)


def shards(ranks):
    return [Shard(rank, ranks) for rank in range(ranks)]


def attention(query_heads, kv_heads=1):
    return AttentionSpec(query_heads, kv_heads, 64, 64, 0.125, RopeSpec(64, ()))


def assert_partition(parts, total):
    assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), total]
    assert all(part.start <= part.stop for part in parts)


@seeded
@given(kv_heads=st.integers(1, 16), group=st.integers(1, 16), ranks=rank_counts)
@example(kv_heads=3, group=3, ranks=2)
@example(kv_heads=2, group=7, ranks=4)
def test_each_query_head_has_one_rank_which_holds_its_kv_head(kv_heads, group, ranks):
    total = kv_heads * group
    parts = [attention(total, kv_heads).heads(shard) for shard in shards(min(ranks, total))]
    assert_partition([part.queries for part in parts], total)
    counts = [len(part.queries) for part in parts]
    assert min(counts) >= max(1, max(counts) - 1)
    for part in parts:
        wanted = [head // group for head in part.queries]
        assert [part.kv[(local + part.skew) // part.group] for local in range(len(wanted))] == wanted
        assert set(part.kv) == set(wanted)


@seeded
@given(total=widths, ranks=rank_counts)
@example(total=32001, ranks=2)
@example(total=256, ranks=2)
@example(total=255, ranks=2)
def test_a_width_is_cut_into_aligned_parts_of_nearly_equal_size(total, ranks):
    parts = [shard.width(total) for shard in shards(ranks)]
    assert_partition(parts, total)
    unit, sizes = 128 if total // ranks >= 128 else 8, [len(part) for part in parts]
    assert all(part.start % unit == 0 for part in parts if part)
    assert sizes == sorted(sizes, reverse=True) and sizes[0] < total / ranks + unit
    assert {shard.widest(total) for shard in shards(ranks)} == {sizes[0]}


def test_seven_quantization_groups_go_to_two_ranks_whole():
    assert [shard.width(896) for shard in shards(2)] == [range(512), range(512, 896)]


@seeded
@given(
    layers=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 300)), min_size=1, max_size=3),
    vocabulary=widths,
    ranks=rank_counts,
)
@example(layers=[(8, 300)], vocabulary=24, ranks=4)
@example(layers=[(8, 300), (8, 24)], vocabulary=300, ranks=4)
@example(layers=[(4, 25)], vocabulary=25, ranks=4)
def test_a_rank_count_is_refused_exactly_when_a_rank_would_hold_nothing(layers, vocabulary, ranks):
    specs = tuple((attention(heads), MlpSpec(width)) for heads, width in layers)
    spec = ModelSpec(vocabulary, 64, specs, 1e-5, 64, tied_head=False, dtype="bfloat16")
    if all(
        self_attn.heads(shard).queries and shard.width(mlp.intermediate) and shard.width(vocabulary)
        for shard in shards(ranks)
        for self_attn, mlp in specs
    ):
        check_rank_count(spec, ranks)
    else:
        with pytest.raises(StartupError, match=f"--gpus {ranks} "):
            check_rank_count(spec, ranks)
