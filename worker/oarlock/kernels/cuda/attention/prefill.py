"""Launches prefill attention, which takes a segment of several tokens in query tiles."""

from torch import Tensor

from oarlock.kernels.cuda.attention.arguments import head_defines, heads_argument, page_arguments
from oarlock.kernels.cuda.attention.schedule import Schedule
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Heads, KvPages, Qkv


class PrefillAttention:
    def __init__(self, launcher: Launcher, schedule: Schedule) -> None:
        self._launcher = launcher
        self._schedule = schedule

    def attend(self, qkv: Qkv, heads: Heads, pages: KvPages, out: Tensor) -> None:
        launcher, gpu, defines = self._launcher, self._launcher.gpu, head_defines(heads, pages)
        query_bytes, two_stages = 32 * (heads.spec.key_dim + 24), 33 << 10
        warps = 8 if 8 * query_bytes + two_stages <= gpu.shared_bytes else 4
        tiles, tile_count = self._schedule.query_tiles()
        launcher.launch(
            "prefill_attention",
            defines | {"WARPS": warps},
            (gpu.sms, 1),
            32 * (warps + (4 if defines["FP8_KV"] else 1)),
            shared_bytes=gpu.shared_bytes,
            heads=heads_argument(qkv, heads, pages),
            key_runs=launcher.tma_matrix(pages.key_rows, 64),
            value_runs=launcher.tma_matrix(pages.value_rows, 64),
            tiles=tiles,
            tile_count=tile_count,
            out=out,
            **page_arguments(launcher, pages),
        )
