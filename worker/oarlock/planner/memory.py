"""How large a step may be, and how much memory is left for the KV pool."""

import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.settings import Settings
from oarlock.core.spec import ModelSpec

_SCORED_TOKENS = 256  # A step has room for this many rows of logits, however few streams are allowed.
GPU_RESERVE_BYTES = 1 << 30  # For the CUDA context, graphs, and the libraries' own scratch.
_CPU_POOL_BYTES = 2 << 30


def step_limits(settings: Settings, spec: ModelSpec) -> StepLimits:
    tokens = max(settings.step_tokens, settings.max_streams)
    logits = max(settings.max_streams, min(tokens, _SCORED_TOKENS))
    return StepLimits(settings.max_streams, tokens, logits, settings.max_context or spec.max_context)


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
        spare = min(allowed, free // sharing) - GPU_RESERVE_BYTES
    # Twice what every stream could fill leaves the prefix cache as much again.
    useful = 2 * limits.slots * ceil_div(limits.max_context, PAGE_TOKENS)
    return max(0, min(useful, spare // (token_bytes * PAGE_TOKENS)))
