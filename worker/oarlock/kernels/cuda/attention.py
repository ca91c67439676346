"""Launches the kernels that describe a step and attend over pages."""

import math
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.backend import VECTOR_TOKENS, Heads, KvPages, Qkv
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.state import DeviceState, StepShape

MAX_SPLITS = 64
_ROUND = 6 * PAGE_TOKENS  # Positions that a block loads at once.
_PACK = 8  # Query heads that share one read of their KV head.
_SPLIT_WORDS = 8


def max_splits(sms: int, kv_heads: int) -> int:
    """Enough for one long sequence to keep every SM busy."""
    return max(1, min(MAX_SPLITS, sms // kv_heads))


def partial_floats(value_dim: int) -> int:
    return 16 * ceil_div(value_dim, 16) + 4


class PagedAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState, kv_heads: int) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state
        self._max_splits = max_splits(launcher.gpu.sms, kv_heads)
        self._splits = state.words.new_zeros(state.limits.logits * self._max_splits, _SPLIT_WORDS)
        self._split_count = state.words.new_zeros(1)

    def begin_step(self, shape: StepShape) -> None:
        state = self._state
        self._launcher.launch(
            "begin_step",
            {},
            (1, 1),
            256,
            overlap=False,
            rows=state.rows,
            row_count=state.row_count,
            history=state.history,
            page_table=state.page_table,
            lengths=state.lengths,
            tokens=state.tokens,
            logit_tokens=state.logit_tokens,
            splits=self._splits,
            split_count=self._split_count,
            history_stride=state.history.stride(0),
            page_stride=state.page_table.stride(0),
            token_count=shape.tokens,
            logit_count=shape.logits,
            paged_tokens=shape.paged_tokens,
            # A large batch fills the GPU without splitting, and does not promise the same bits.
            min_split=_ROUND * (4 if shape.tokens <= VECTOR_TOKENS else 16),
            max_splits=self._max_splits,
            split_multiple=_ROUND,
        )

    def prepare(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        warps = len(heads.shard.queries) + 2 * len(heads.shard.kv)
        self._launcher.launch(
            "prepare_qkv",
            _dimensions(heads),
            (ceil_div(warps, 8), len(qkv.queries)),
            256,
            heads=_heads_argument(qkv, heads, pages),
            tokens=self._state.tokens,
        )

    def attend(self, qkv: Qkv, heads: Heads, pages: KvPages, prepare: bool, out: Tensor) -> None:
        gpu, shard, tokens = self._launcher.gpu, heads.shard, len(out)
        partials = (tokens * self._max_splits, len(shard.queries), partial_floats(heads.spec.value_dim))
        self._launcher.launch(
            "paged_attention",
            _dimensions(heads) | {"PACK": min(shard.group, _PACK), "PREPARE": int(prepare)},
            # A large batch has no neighbour to leave room for.
            (gpu.sms * (2 if gpu.hopper and tokens > VECTOR_TOKENS else 1), 1),
            224,
            shared_bytes=gpu.chained_shared_bytes,
            keys=self._launcher.boxed(pages.keys, PAGE_TOKENS),
            values=self._launcher.boxed(pages.values, PAGE_TOKENS),
            heads=_heads_argument(qkv, heads, pages),
            splits=self._splits,
            split_count=self._split_count,
            page_table=self._state.page_table,
            partials=self._buffers.view(Region.WORKSPACE, torch.float32, *partials),
            counters=self._buffers.view(
                Region.COUNTERS, torch.int32, tokens, len(shard.kv) * ceil_div(shard.group, _PACK)
            ),
            out=out,
            page_stride=self._state.page_table.stride(0),
            group=shard.group,
            skew=shard.skew,
            scale=heads.spec.scale * math.log2(math.e),
        )


def _dimensions(heads: Heads) -> dict[str, int]:
    return {"KEY_DIM": heads.spec.key_dim, "VALUE_DIM": heads.spec.value_dim}


def _heads_argument(qkv: Qkv, heads: Heads, pages: KvPages) -> dict[str, Any]:
    return {
        "queries": qkv.queries,
        "keys": qkv.keys,
        "values": qkv.values,
        "key_pages": pages.keys,
        "value_pages": pages.values,
        "query_gain": heads.query_gain,
        "key_gain": heads.key_gain,
        "angles": heads.angles,
        "query_stride": qkv.queries.stride(0),
        "key_stride": qkv.keys.stride(0),
        "value_stride": qkv.values.stride(0),
        "query_heads": len(heads.shard.queries),
        "kv_heads": len(heads.shard.kv),
        "pool_tokens": pages.keys.shape[1],
        "pairing_dim": heads.spec.rope.pairing_dim,
        "norm_values": heads.norm_values,
        "eps": heads.eps,
    }
