"""Launches prepare_qkv: the heads' norms and RoPE, and the writing of keys and values to their pages."""

from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.cuda.attention.arguments import head_defines, heads_argument
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Heads, KvPages, Qkv

_LONGEST_RUN = 8  # Heads that a warp prepares at once, where there are enough to fill the GPU.


def prepare_qkv(launcher: Launcher, qkv: Qkv, heads: Heads, pages: KvPages, tokens: Tensor) -> None:
    per_token = len(heads.shard.queries) + 2 * len(heads.shard.kv)
    run = min(ceil_div(len(tokens) * per_token, 32 * launcher.gpu.sms), _LONGEST_RUN)
    launcher.launch_small(
        "prepare_qkv",
        ceil_div(len(tokens) * ceil_div(per_token, run), 8),
        256,
        len(tokens),
        head_defines(heads, pages),
        heads=heads_argument(qkv, heads, pages),
        tokens=tokens,
        token_count=len(tokens),
        run=run,
    )


def mean_squares(launcher: Launcher, queries: Tensor, keys: Tensor, totals: tuple[int, int], out: Tensor) -> None:
    launcher.launch_small(
        "mean_squares",
        ceil_div(len(out), 2),
        128,
        len(out),
        queries=queries,
        keys=keys,
        out=out,
        tokens=len(out),
        query_stride=queries.stride(0),
        key_stride=keys.stride(0),
        query_width=queries.shape[1],
        key_width=keys.shape[1],
        query_total=totals[0],
        key_total=totals[1],
    )
