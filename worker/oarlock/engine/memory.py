"""How large a step may be, and how much memory is left for the KV pool."""

from bisect import bisect_right
from collections.abc import Sequence

import torch

from oarlock.core.errors import StartupError
from oarlock.core.layout import lay_out
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.settings import Settings
from oarlock.models.sharding import Shard
from oarlock.models.spec import ModelSpec

_SCORED_TOKENS = 256  # A step has room for this many rows of logits, however few streams are allowed.
GPU_RESERVE_BYTES = 1 << 30  # For the CUDA context, graphs, and the libraries' own scratch.
_CPU_POOL_BYTES = 2 << 30
_DRAFT_SHARE = 0.6  # Of a step's bytes: a draft that reads more saves too little.


def step_limits(settings: Settings, specs: Sequence[ModelSpec], itemsize: int, lookahead: bool = False) -> StepLimits:
    """For a model and any draft model or head, whose activations have `itemsize` bytes."""
    tokens = max(settings.step_tokens, settings.max_streams)
    logits = max(settings.max_streams, min(tokens, _SCORED_TOKENS))
    max_context, itemsize = settings.max_context or specs[0].max_context, 1 if settings.fp8_kv else itemsize
    if (settings.max_streams + 1) * (max_context + PAGE_TOKENS) >= 2**31:  # Kernels count positions through all slots.
        raise StartupError(f"--max-streams {settings.max_streams} is too many for --max-context {max_context}")
    shards = [Shard(rank, settings.gpus) for rank in range(settings.gpus)]
    caches = [[cache for spec in specs for cache in spec.caches(shard, itemsize).values()] for shard in shards]
    return StepLimits(settings.max_streams, tokens, logits, max_context, lay_out(caches, max_context), int(lookahead))


def spare_bytes(settings: Settings, device: torch.device) -> int:
    """What this rank could give to the KV pool, once its weights and buffers are in place."""
    if device.type == "cpu":
        return _CPU_POOL_BYTES // settings.gpus
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    sharing = settings.gpus * settings.replicas if settings.share_gpu else 1
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * settings.gpu_memory_fraction) // sharing - torch.cuda.memory_reserved(device)
    return min(allowed, free // sharing) - GPU_RESERVE_BYTES


def pool_pages(settings: Settings, limits: StepLimits, spare: int) -> int:
    layout = limits.layout
    if settings.kv_tokens is not None:  # For every layer, whatever its window.
        return layout.sequence_pages(settings.kv_tokens, settings.kv_tokens)
    # Twice what every stream could fill leaves the prefix cache as much again.
    useful = 2 * limits.slots * layout.sequence_pages(limits.max_context, limits.max_context)
    return max(0, min(useful, spare // layout.page_bytes, layout.most_pages))


def longest_context(limits: StepLimits, pages: int) -> int:
    """That one sequence could have, in a pool of its own."""
    # Where every layer has a window, a context could have any length.
    lengths = range(PAGE_TOKENS, max(pages * PAGE_TOKENS, limits.max_context) + PAGE_TOKENS, PAGE_TOKENS)
    return PAGE_TOKENS * bisect_right(
        lengths, pages, key=lambda each: limits.layout.sequence_pages(each, limits.tokens)
    )


def wants_self_draft(settings: Settings, draft_bytes: int, draft_share: float, token_bytes: int, spare: int) -> bool:
    """Where a draft reads a small share of the model's bytes, and leaves the KV pool ample."""
    if settings.draft or settings.speculation != "auto":
        return not settings.draft and settings.speculation == "always"
    return draft_share < _DRAFT_SHARE and leaves_pool_ample(settings, draft_bytes, token_bytes, spare)


def leaves_pool_ample(settings: Settings, draft_bytes: int, token_bytes: int, spare: int) -> bool:
    left = spare - max(settings.kv_tokens or 0, settings.max_context or 0) * token_bytes
    return draft_bytes < min(spare / 4, left)
