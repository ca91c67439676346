"""The defines and arguments that the attention kernels share. See csrc/attention/heads.cuh."""

import math
from typing import Any

from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Heads, KvPages, Qkv

_NO_WINDOW = 2**30
_LOG2_E = math.log2(math.e)


def window(heads: Heads) -> int:
    return min(heads.spec.window or _NO_WINDOW, _NO_WINDOW)


def head_defines(heads: Heads, pages: KvPages) -> dict[str, int]:
    return {
        "KEY_DIM": heads.spec.key_dim,
        "VALUE_DIM": heads.spec.value_dim,
        "FP8_KV": int(pages.keys.itemsize == 1),
        "GATED": int(heads.gated),
        "NORMS_ACROSS": int(heads.query_gain is not None and heads.query_gain.ndim == 2),
    }


def page_arguments(launcher: Launcher, pages: KvPages) -> dict[str, Any]:
    return {
        "keys": launcher.tma_matrix(pages.key_rows, PAGE_TOKENS),
        "values": launcher.tma_matrix(pages.value_rows, PAGE_TOKENS),
        "page_stride": pages.table.stride(0),
    }


def heads_argument(qkv: Qkv, heads: Heads, pages: KvPages) -> dict[str, Any]:
    spec, shard, growth = heads.spec, heads.shard, heads.query_growth
    key_scale, value_scale = heads.kv_scales
    return {
        "queries": qkv.queries,
        "keys": qkv.keys,
        "values": qkv.values,
        "key_pages": pages.keys,
        "value_pages": pages.values,
        "page_table": pages.table,
        "query_gain": heads.query_gain,
        "key_gain": heads.key_gain,
        "angles": heads.angles,
        "mean_squares": qkv.mean_squares,
        "sinks": heads.sinks,
        "query_stride": qkv.queries.stride(0),
        "key_stride": None if qkv.keys is None else qkv.keys.stride(0),
        "value_stride": None if qkv.values is None else qkv.values.stride(0),
        "query_heads": len(shard.queries),
        "kv_heads": len(shard.kv),
        "group": shard.group,
        "skew": shard.skew,
        "window": window(heads),
        "head_rows": pages.head_rows,
        "page_rows": pages.page_rows,
        "pairing_dim": spec.rope.pairing_dim,
        "norm_values": spec.value_norm,
        "eps": heads.eps,
        "growth_period": growth and growth.period,
        "growth_beta": growth and growth.beta,
        "key_factor": 1 / key_scale,
        "value_factor": 1 / value_scale,
        "value_scale": value_scale,
        "scale": spec.scale * key_scale * _LOG2_E,
        "softcap": (spec.softcap or 0) * _LOG2_E,
    }
