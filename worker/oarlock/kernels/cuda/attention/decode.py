"""Launches decode attention, which takes each token alone and splits its context over the SMs."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.attention.arguments import head_defines, heads_argument, page_arguments, window
from oarlock.kernels.cuda.attention.schedule import SPLIT_MULTIPLE, Schedule, SplitRule
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.operands import Heads, KvPages, Qkv
from oarlock.kernels.state import StepShape

_MAX_SPLITS = 64
_PACK = 8  # Query heads that share one read of their KV head.


class DecodeAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, schedule: Schedule) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._schedule = schedule

    def reserve(self, heads: Heads) -> None:
        rule = self._split_rule(heads)
        self._schedule.reserve(rule)
        most_splits = self._schedule.most_splits(rule)
        self._buffers.reserve(Region.COUNTERS, torch.int32, most_splits, _packs(heads))
        self._buffers.reserve(Region.WORKSPACE, torch.float32, most_splits, *_partial_shape(heads))

    def attend(
        self,
        qkv: Qkv,
        heads: Heads,
        pages: KvPages,
        shape: StepShape,
        inverse_perm: Tensor | None,
        out: Tensor,
    ) -> None:
        gpu, rule = self._launcher.gpu, self._split_rule(heads)
        (splits, split_count), most_splits = self._schedule.splits(rule), self._schedule.most_splits(rule)
        widest = max(heads.spec.key_dim, heads.spec.value_dim)
        # Six warps would leave the ring room for only one stage, and so no load would overlap another.
        warps = 3 if widest > 256 or (widest * pages.keys.itemsize > 384 and heads.shard.group > 6) else 6
        defines = {"WARPS": warps, "PACK": min(heads.shard.group, _PACK), "PREPARE": int(shape.decoding)}
        self._launcher.launch(
            "decode_attention",
            head_defines(heads, pages) | defines,
            # A large batch has no neighbour to leave room for.
            (gpu.sms * (2 if gpu.fits_two_kernels and shape.tokens > BATCH_INVARIANT_TOKENS else 1), 1),
            32 * warps + 32,
            shared_bytes=gpu.chained_shared_bytes,
            heads=heads_argument(qkv, heads, pages),
            splits=splits,
            split_count=split_count,
            partials=self._buffers.view(Region.WORKSPACE, torch.float32, most_splits, *_partial_shape(heads)),
            counters=self._buffers.view(Region.COUNTERS, torch.int32, most_splits, _packs(heads)),
            inverse_perm=inverse_perm,
            out=out,
            **page_arguments(self._launcher, pages),
        )

    def _split_rule(self, heads: Heads) -> SplitRule:
        """With enough splits for one long sequence to keep every SM busy."""
        max_splits = max(1, min(_MAX_SPLITS, self._launcher.gpu.sms // _packs(heads)))
        return SplitRule(window(heads), max_splits, SPLIT_MULTIPLE * (3 if heads.spec.key_dim <= 128 else 1))


def _packs(heads: Heads) -> int:
    return len(heads.shard.kv) * ceil_div(heads.shard.group, _PACK)


def _partial_shape(heads: Heads) -> tuple[int, int]:
    return len(heads.shard.queries), round_up(heads.spec.value_dim, 16) + 4
