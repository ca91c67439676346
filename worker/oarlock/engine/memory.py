"""How large a step may be, and how much memory is left for the KV pool."""

import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.settings import Settings
from oarlock.models.spec import ModelSpec

_SCORED_TOKENS = 256  # A step has room for this many rows of logits, however few streams are allowed.
GPU_RESERVE_BYTES = 1 << 30  # For the CUDA context, graphs, and the libraries' own scratch.
_CPU_POOL_BYTES = 2 << 30
_DRAFT_SHARE = 0.6  # Of a step's bytes: a draft that reads more saves too little.


def step_limits(settings: Settings, spec: ModelSpec) -> StepLimits:
    tokens = max(settings.step_tokens, settings.max_streams)
    logits = max(settings.max_streams, min(tokens, _SCORED_TOKENS))
    return StepLimits(settings.max_streams, tokens, logits, settings.max_context or spec.max_context)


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


def pool_pages(settings: Settings, limits: StepLimits, token_bytes: int, spare: int) -> int:
    if settings.kv_tokens is not None:
        return ceil_div(settings.kv_tokens, PAGE_TOKENS)
    # Twice what every stream could fill leaves the prefix cache as much again.
    useful = 2 * limits.slots * ceil_div(limits.max_context, PAGE_TOKENS)
    return max(0, min(useful, spare // (token_bytes * PAGE_TOKENS)))


def wants_self_draft(settings: Settings, draft_bytes: int, draft_share: float, token_bytes: int, spare: int) -> bool:
    """Where a draft reads a small share of the model's bytes, and leaves the KV pool ample."""
    if settings.draft or settings.speculation != "auto":
        return not settings.draft and settings.speculation == "always"
    left = spare - max(settings.kv_tokens or 0, settings.max_context or 0) * token_bytes
    return draft_share < _DRAFT_SHARE and draft_bytes < min(spare / 4, left)
