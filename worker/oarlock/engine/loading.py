"""Brings one rank from a checkpoint to a runner that is ready for plans."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from msgspec.structs import replace

from oarlock.comm.collectives import Collectives
from oarlock.core.errors import StartupError
from oarlock.core.messages import Progress, Ready
from oarlock.core.settings import RankConfig, Settings
from oarlock.engine.memory import longest_context, pool_pages, spare_bytes, step_limits, wants_self_draft
from oarlock.engine.peers import connect_peers
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.backend import check_supported, cuda_backend
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.reference.backend import reference_backend
from oarlock.kernels.reference.ops import ReferenceOps
from oarlock.kernels.state import DeviceState
from oarlock.models.builder import build_decoder
from oarlock.models.decoder import Decoder
from oarlock.models.layers.context import RankContext
from oarlock.models.spec import ModelSpec
from oarlock.runner.runner import Runner
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.source import open_source


def make_context(
    settings: Settings,
    spec: ModelSpec,
    device: torch.device,
    collectives: Collectives,
    launcher: Launcher | None,
    state: DeviceState,
) -> RankContext:
    """With a launcher the back end is CUDA, and without one plain torch."""
    buffers = Buffers(device)
    if launcher is None:
        return RankContext(settings, reference_backend(state), buffers, collectives)
    check_supported(spec, settings.fp8_kv)
    return RankContext(settings, cuda_backend(launcher, buffers, state), buffers, collectives)


def load_decoders(
    settings: Settings,
    folder: Path,
    device: torch.device,
    collectives: Collectives,
    launcher: Launcher | None,
    report: Callable[[Progress], None] = lambda progress: None,
    spec: ModelSpec | None = None,
) -> tuple[Decoder, Decoder | None]:
    """The model, and any draft model. The two share the device's state. Give `spec` if it is already read."""

    def load(stage: str, settings: Settings, folder: Path, spec: ModelSpec) -> Decoder:
        if launcher:  # A draft may be saved in the other 16-bit type.
            spec = dataclasses.replace(spec, dtype="float16" if launcher.dtype == torch.float16 else "bfloat16")
        context = make_context(settings, spec, device, collectives, launcher, state)
        with closing(open_source(folder, spec, device, settings.random_weights)) as source:
            return build_decoder(context, spec, source, lambda done: report(Progress(stage, done, len(spec.layers))))

    spec = spec or read_spec(folder)
    drafts = [read_spec(Path(settings.draft))] if settings.draft and settings.speculation != "off" else []
    itemsize = (launcher.dtype if launcher else ReferenceOps.dtype).itemsize
    state = DeviceState(step_limits(settings, [spec, *drafts], itemsize), device)
    decoder = load("weights", settings, folder, spec)
    if not (settings.draft and drafts):
        return decoder, None
    plain = replace(settings, lora=(), lora_folder=None, decode_weights=None)
    return decoder, load("draft", plain, Path(settings.draft), drafts[0])


def add_self_draft(decoder: Decoder, spare: int) -> None:
    """If every rank has reason and room to."""
    context = decoder.context
    share = decoder.draft_step_bytes / decoder.step_bytes
    if isinstance(context.ops, ReferenceOps):
        share = 1  # It holds every weight in float32.
    wanted = wants_self_draft(context.settings, decoder.draft_bytes, share, decoder.kv_cache.token_bytes, spare)
    if all(context.collectives.exchange(wanted)):
        decoder.add_drafts()


def load_model(
    config: RankConfig, collectives: Collectives, report: Callable[[Progress], None]
) -> tuple[Decoder, Decoder | None]:
    settings, folder, device = config.settings, Path(config.folder), torch.device(config.device)
    spec, launcher = read_spec(folder), None
    if device.type == "cuda":
        launcher = Launcher(Gpu.of(device), getattr(torch, spec.dtype), Path(config.kernel_cache))
    collectives.warm_up()  # Before any memory is counted, and outside any graph.
    decoder, draft = load_decoders(settings, folder, device, collectives, launcher, report, spec)
    collectives.exchange(0)  # Ranks that share a GPU have all loaded after this.
    add_self_draft(decoder, spare_bytes(settings, device))
    if settings.all_reduce == "peer" and settings.gpus > 1:
        decoders = [decoder, draft] if draft else [decoder]
        connect_peers([each.context for each in decoders], max(each.spec.hidden for each in decoders))
    return decoder, draft


def make_cache(decoder: Decoder, pages: int) -> CacheManager:
    """The scheduler's side of the KV cache."""
    return CacheManager(decoder.context.limits, pages, decoder.context.settings.prefix_cache)


def start_runner(
    config: RankConfig, decoder: Decoder, draft: Decoder | None, report: Callable[[Progress], None]
) -> tuple[Runner, Ready]:
    settings, device = config.settings, torch.device(config.device)
    collectives, limits = decoder.context.collectives, decoder.context.limits
    decoders = [decoder, draft] if draft else [decoder]
    weight_bytes = sum(each.weight_bytes for each in decoders)
    all_step_bytes = sum(collectives.exchange(decoder.step_bytes))
    pages = min(collectives.exchange(pool_pages(settings, limits, spare_bytes(settings, device))))
    bytes_before_kv = torch.cuda.memory_reserved(device) if device.type == "cuda" else weight_bytes
    kv_tokens = longest_context(limits, pages)
    if kv_tokens < (settings.max_context or 1):
        raise StartupError(
            f"the KV pool has room for {kv_tokens} tokens after {weight_bytes / 1e9:.1f} GB of weights; "
            "lower --max-context, or raise --gpu-memory-fraction, --gpus or --kv-tokens"
        )
    runner = Runner(decoder, pages, config.token_limit, draft)
    runner.warm_up(lambda done, total: report(Progress("graphs", done, total)))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return runner, Ready(
        min(limits.max_context, kv_tokens),
        kv_tokens,
        name,
        weight_bytes,
        bytes_before_kv,
        all_step_bytes,
        pages,
        limits.layout.stream_pages,
    )
