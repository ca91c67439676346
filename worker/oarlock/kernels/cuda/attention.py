"""Launches the kernels that describe a step and attend over pages."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.operands import Activations, Heads, KvPages, Qkv
from oarlock.kernels.state import DeviceState, StepShape

_MAX_SPLITS = 64
_ROUND = 6 * PAGE_TOKENS  # The most positions that a block loads at once.
_PACK = 8  # Query heads that share one read of their KV head.
_LONGEST_RUN = 8  # Heads that a warp prepares at once, where there are enough to fill the GPU.
_SPLIT_WORDS, _TILE_WORDS = 16, 4
_NO_WINDOW = 2**30
_LOG2_E = math.log2(math.e)


class _Kind(NamedTuple):
    """Layers of one kind split a context alike."""

    window: int
    max_splits: int
    min_split: int


class PagedAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state
        self._most_tokens = max(state.limits.slots, BATCH_INVARIANT_TOKENS)  # That use decode attention in one step.
        self._kinds: list[_Kind] = []
        self._kind_table = self._counts = state.words.new_zeros(1)

    def reserve(self, heads: Heads) -> None:
        if (kind := self._kind(heads)) not in self._kinds:
            self._kinds.append(kind)
            self._kind_table = self._state.words.new_tensor(self._kinds)
            self._counts = self._state.words.new_zeros(1 + len(self._kinds))
        splits, reserve = self._most_tokens * kind.max_splits, self._buffers.reserve
        reserve(Region.SPLITS, torch.int32, *self._splits_shape)
        reserve(Region.TILES, torch.int32, self._state.limits.tokens, _TILE_WORDS)
        reserve(Region.COUNTERS, torch.int32, splits, _packs(heads))
        reserve(Region.WORKSPACE, torch.float32, splits, *_partial_shape(heads))

    def begin_step(self, shape: StepShape) -> None:
        state = self._state
        self._launcher.launch(
            "begin_step",
            {},
            (1, 1),
            256,
            overlap=False,
            rows=state.segments,
            segment_count=state.segment_count,
            slots=state.slots,
            history=state.history,
            page_table=state.page_table,
            kinds=self._kind_table,
            alternates=state.alternates,
            gaps=state.gaps,
            spare_rows=state.spare_rows,
            drafted=state.drafted,
            lengths=state.lengths,
            tokens=state.tokens,
            logit_tokens=state.logit_tokens,
            tiles=self._tiles,
            splits=self._splits,
            counts=self._counts,
            history_stride=state.history.stride(0),
            page_stride=state.page_table.stride(0),
            split_stride=self._splits_shape[1],
            kind_count=len(self._kinds),
            token_count=shape.tokens,
            logit_count=state.limits.logits,
            tiled=shape.prefill,
            purpose=shape.purpose,
            guess_tokens=1 if shape.decoding else 2,
            # A large batch fills the GPU without splitting, and does not promise the same bits.
            min_split_factor=1 if shape.tokens <= BATCH_INVARIANT_TOKENS else 4,
            split_multiple=_ROUND,
        )

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, inverse_perm: Tensor | None, out: Tensor
    ) -> Activations:
        launcher, spec = self._launcher, heads.spec
        defines = {"KEY_DIM": spec.key_dim, "VALUE_DIM": spec.value_dim, "FP8_KV": int(pages.keys.itemsize == 1)}
        arguments = {
            "keys": launcher.boxed(pages.keys, PAGE_TOKENS),
            "values": launcher.boxed(pages.values, PAGE_TOKENS),
            "heads": _heads_argument(qkv, heads, pages),
            "page_table": self._state.page_table,
            "page_stride": self._state.page_table.stride(0),
            "out": out,
        }
        if not shape.decoding:
            per_token = len(heads.shard.queries) + 2 * len(heads.shard.kv)
            run = min(ceil_div(shape.tokens * per_token, 32 * launcher.gpu.sms), _LONGEST_RUN)
            launcher.launch_small(
                "prepare_qkv",
                ceil_div(shape.tokens * ceil_div(per_token, run), 8),
                256,
                shape.tokens,
                defines,
                heads=arguments["heads"],
                tokens=self._state.tokens,
                token_count=shape.tokens,
                run=run,
            )
        inverse_perm = inverse_perm if shape.tokens <= BATCH_INVARIANT_TOKENS else None
        self._decode(heads, shape, defines, arguments | {"inverse_perm": inverse_perm})
        if shape.prefill:
            self._prefill(heads, pages, defines, arguments)
        return Activations(out, ordered=inverse_perm is not None)

    def _decode(self, heads: Heads, shape: StepShape, defines: dict[str, int], arguments: dict[str, Any]) -> None:
        gpu, kind = self._launcher.gpu, self._kind(heads)
        index, splits = self._kinds.index(kind), self._most_tokens * kind.max_splits
        warps = 6 if max(heads.spec.key_dim, heads.spec.value_dim) <= 256 else 3
        self._launcher.launch(
            "decode_attention",
            defines | {"WARPS": warps, "PACK": min(heads.shard.group, _PACK), "PREPARE": int(shape.decoding)},
            # A large batch has no neighbour to leave room for.
            (gpu.sms * (2 if gpu.hopper and shape.tokens > BATCH_INVARIANT_TOKENS else 1), 1),
            32 * warps + 32,
            shared_bytes=gpu.chained_shared_bytes,
            splits=self._splits[index],
            split_count=self._counts[1 + index],
            partials=self._buffers.view(Region.WORKSPACE, torch.float32, splits, *_partial_shape(heads)),
            counters=self._buffers.view(Region.COUNTERS, torch.int32, splits, _packs(heads)),
            **arguments,
        )

    def _prefill(self, heads: Heads, pages: KvPages, defines: dict[str, int], arguments: dict[str, Any]) -> None:
        launcher, gpu = self._launcher, self._launcher.gpu
        query_bytes, two_slots = 32 * (heads.spec.key_dim + 24), 33 << 10
        warps = 8 if 8 * query_bytes + two_slots <= gpu.shared_bytes else 4
        launcher.launch(
            "prefill_attention",
            defines | {"WARPS": warps, "WARPGROUPS": int(gpu.has_warpgroup_products)},
            (gpu.sms, 1),
            32 * (warps + (4 if defines["FP8_KV"] else 1)),
            shared_bytes=gpu.shared_bytes,
            key_runs=launcher.boxed(pages.keys, 64),
            value_runs=launcher.boxed(pages.values, 64),
            tiles=self._tiles,
            tile_count=self._counts,
            **arguments,
        )

    def _kind(self, heads: Heads) -> _Kind:
        """With enough splits for one long sequence to keep every SM busy."""
        max_splits = max(1, min(_MAX_SPLITS, self._launcher.gpu.sms // _packs(heads)))
        return _Kind(_window(heads), max_splits, _ROUND * (3 if heads.spec.key_dim <= 128 else 1))

    @property
    def _splits_shape(self) -> tuple[int, int, int]:
        most_splits = max((kind.max_splits for kind in self._kinds), default=0)
        return len(self._kinds), self._most_tokens * most_splits, _SPLIT_WORDS

    @property
    def _splits(self) -> Tensor:
        return self._buffers.view(Region.SPLITS, torch.int32, *self._splits_shape)

    @property
    def _tiles(self) -> Tensor:
        return self._buffers.view(Region.TILES, torch.int32, self._state.limits.tokens, _TILE_WORDS)


def _window(heads: Heads) -> int:
    return min(heads.spec.window or _NO_WINDOW, _NO_WINDOW)


def _packs(heads: Heads) -> int:
    return len(heads.shard.kv) * ceil_div(heads.shard.group, _PACK)


def _partial_shape(heads: Heads) -> tuple[int, int]:
    return len(heads.shard.queries), round_up(heads.spec.value_dim, 16) + 4


def _heads_argument(qkv: Qkv, heads: Heads, pages: KvPages) -> dict[str, Any]:
    spec, shard = heads.spec, heads.shard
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
        "key_stride": None if qkv.keys is None else qkv.keys.stride(0),
        "value_stride": None if qkv.values is None else qkv.values.stride(0),
        "query_heads": len(shard.queries),
        "kv_heads": len(shard.kv),
        "group": shard.group,
        "skew": shard.skew,
        "window": _window(heads),
        "pool_tokens": pages.keys.shape[1],
        "pairing_dim": spec.rope.pairing_dim,
        "norm_values": spec.value_norm,
        "eps": heads.eps,
        "scale": spec.scale * _LOG2_E,
        "softcap": (spec.softcap or 0) * _LOG2_E,
    }
