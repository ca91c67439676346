"""How a rank spends its memory: scratch buffers first, then the KV pool."""

import torch

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.settings import Settings
from oarlock.core.sharding import Shard
from oarlock.core.spec import ModelSpec
from oarlock.kernels.backend import PIECE, VECTOR_TOKENS
from oarlock.kernels.buffers import Region
from oarlock.kernels.cuda.attention import max_splits, partial_floats
from oarlock.kernels.cuda.backend import BAND, BAND_WORDS
from oarlock.kernels.cuda.packing import PACKED_SPAN, TILE_ROWS

_GRAPH_TOKENS = 256  # Steps up to this size can be CUDA graphs, however few streams are allowed.
_UNPACKING_BYTES = 128 << 20  # Enough rows at a time to keep cuBLAS efficient.
_GPU_RESERVE_BYTES = 1 << 30  # For the CUDA context, graphs, and the libraries' own scratch.
_CPU_POOL_BYTES = 2 << 30


def step_limits(settings: Settings, spec: ModelSpec) -> StepLimits:
    tokens = max(settings.step_tokens, settings.max_streams)
    logits = max(settings.max_streams, min(tokens, _GRAPH_TOKENS))
    return StepLimits(settings.max_streams, tokens, logits, settings.max_context or spec.max_context)


def buffer_sizes(spec: ModelSpec, shard: Shard, limits: StepLimits, dtype: torch.dtype, sms: int) -> dict[Region, int]:
    """Each region is as large as the largest of its uses."""
    activation = limits.tokens * dtype.itemsize  # Bytes for each column.
    logits = 4 * limits.logits * shard.ranks * round_up(shard.widest(spec.vocab_size), PIECE)
    uses = {
        Region.RESIDUAL: [activation * spec.hidden],
        Region.NORMED: [activation * spec.hidden],
        Region.DELTA: [activation * spec.hidden],
        Region.SQUARES: [4 * VECTOR_TOKENS * ceil_div(spec.hidden, TILE_ROWS)],
        Region.PROJECTED: [logits],
        Region.MIXED: [4 * limits.logits * ceil_div(spec.vocab_size, BAND) * BAND_WORDS],
        Region.WORKSPACE: [logits],
        Region.COUNTERS: [],
    }
    for layer in set(spec.layers):
        attention, heads = layer.attention, shard.heads(layer.attention)
        queries, kv_width = len(heads.queries), attention.key_dim + attention.value_dim
        intermediate = round_up(len(shard.width(layer.mlp.intermediate)), PIECE)
        unpacked_gate_up = 2 * (2 * intermediate + TILE_ROWS) * (spec.hidden + 2 * PACKED_SPAN)
        splits = limits.logits * max_splits(sms, len(heads.kv))
        uses[Region.PROJECTED] += [
            activation * (queries * attention.key_dim + len(heads.kv) * kv_width),
            activation * 2 * intermediate,
        ]
        uses[Region.MIXED] += [activation * queries * attention.value_dim, activation * intermediate]
        uses[Region.WORKSPACE] += [
            min(_UNPACKING_BYTES, unpacked_gate_up),
            2 * TILE_ROWS * (max(intermediate, queries * attention.value_dim) + 2 * PACKED_SPAN),
            4 * splits * queries * partial_floats(attention.value_dim),
            round_up(limits.max_context, PAGE_TOKENS) * kv_width * dtype.itemsize,  # One KV head, gathered.
        ]
        uses[Region.COUNTERS].append(4 * limits.logits * len(heads.kv) * heads.group)
    return {region: max(sizes) for region, sizes in uses.items()}


def pool_pages(settings: Settings, limits: StepLimits, token_bytes: int, device: torch.device) -> int:
    """How many KV pages this rank could hold, once its weights and buffers are in place."""
    if settings.kv_tokens is not None:
        return ceil_div(settings.kv_tokens, PAGE_TOKENS)
    if device.type == "cpu":
        spare = _CPU_POOL_BYTES // settings.gpus
    else:
        sharing = settings.gpus if settings.share_gpu else 1
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * settings.gpu_memory_fraction) // sharing - torch.cuda.memory_reserved(device)
        spare = min(allowed, free // sharing) - _GPU_RESERVE_BYTES
    # Twice what every stream could fill leaves the prefix cache as much again.
    useful = 2 * limits.slots * ceil_div(limits.max_context, PAGE_TOKENS)
    return max(0, min(useful, spare // (token_bytes * PAGE_TOKENS)))
