"""Brings one rank from a checkpoint to a runner that is ready for plans."""

from collections.abc import Callable
from pathlib import Path

import torch

from oarlock.checkpoint.config import read_spec
from oarlock.checkpoint.source import open_source
from oarlock.comm.collectives import Collectives
from oarlock.core.errors import StartupError
from oarlock.core.messages import Progress, Ready
from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.settings import RankConfig, Settings
from oarlock.core.spec import ModelSpec
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.backend import CudaBackend, check_supported
from oarlock.kernels.cuda.gpu import Gpu
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.reference.backend import ReferenceBackend
from oarlock.kernels.state import DeviceState
from oarlock.layers.context import RankContext
from oarlock.models.builder import build_decoder
from oarlock.models.decoder import Decoder
from oarlock.planner.memory import pool_pages, step_limits
from oarlock.runner.runner import Runner


def make_context(
    settings: Settings, spec: ModelSpec, device: torch.device, collectives: Collectives, launcher: Launcher | None
) -> RankContext:
    """With a launcher the back end is CUDA, and without one plain torch."""
    state, buffers = DeviceState(step_limits(settings, spec), device), Buffers(device)
    if launcher is None:
        return RankContext(settings, ReferenceBackend(state), buffers, collectives)
    check_supported(spec, settings.fp8_kv)
    return RankContext(settings, CudaBackend(launcher, buffers, state), buffers, collectives)


def load_model(
    config: RankConfig, collectives: Collectives, report: Callable[[Progress], None]
) -> tuple[ModelSpec, Decoder]:
    settings, folder, device = config.settings, Path(config.folder), torch.device(config.device)
    spec = read_spec(folder)
    launcher = None
    if device.type == "cuda":
        launcher = Launcher(Gpu.of(device), getattr(torch, spec.dtype), Path(config.kernel_cache))
    context = make_context(settings, spec, device, collectives, launcher)
    source = open_source(folder, spec, device, settings.random_weights)
    try:
        return spec, build_decoder(
            context, spec, source, lambda done: report(Progress("weights", done, len(spec.layers)))
        )
    finally:
        source.close()


def start_runner(config: RankConfig, decoder: Decoder, report: Callable[[Progress], None]) -> tuple[Runner, Ready]:
    settings, device = config.settings, torch.device(config.device)
    collectives, limits = decoder.context.collectives, decoder.context.backend.state.limits
    weight_bytes = decoder.weight_bytes
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    all_step_bytes = sum(collectives.exchange(decoder.step_bytes))  # Ranks that share a GPU have all loaded after this.
    bytes_before_kv = torch.cuda.memory_reserved(device) if device.type == "cuda" else weight_bytes

    pages = min(collectives.exchange(pool_pages(settings, limits, decoder.pool.token_bytes, device)))
    kv_tokens = pages * PAGE_TOKENS
    if kv_tokens < (settings.max_context or 1):
        raise StartupError(
            f"the KV pool has room for {kv_tokens} tokens after {weight_bytes / 1e9:.1f} GB of weights; "
            "lower --max-context, or raise --gpu-memory-fraction, --gpus or --kv-tokens"
        )
    runner = Runner(decoder, pages, config.token_limit)
    runner.warm_up(lambda done, total: report(Progress("graphs", done, total)))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return runner, Ready(
        min(limits.max_context, kv_tokens), kv_tokens, name, weight_bytes, bytes_before_kv, all_step_bytes
    )
