"""Brings one rank from a checkpoint to a runner that is ready for plans."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from msgspec.structs import replace

from oarlock.comm.collectives import Collectives
from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.messages import Progress, Ready
from oarlock.core.settings import RankConfig, Settings
from oarlock.engine.memory import (
    leaves_pool_ample,
    longest_context,
    pool_pages,
    spare_bytes,
    step_limits,
    wants_self_draft,
)
from oarlock.engine.peers import connect_peers
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.backend import check_supported, cuda_backend
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.reference.backend import reference_backend
from oarlock.kernels.reference.ops import ReferenceOps
from oarlock.kernels.state import DeviceState
from oarlock.models.builder import build_decoder, build_draft_head
from oarlock.models.decoder import Decoder
from oarlock.models.draft_heads import DraftHeadSpec, MtpSpec, PairedHeadSpec, built_in_head
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.paired_heads import MtpHead
from oarlock.models.spec import ModelSpec
from oarlock.runner.proposers.choose import speculates
from oarlock.runner.runner import Runner
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.drafts import holds_head, layers_of, read_draft
from oarlock.weights.sources.source import WeightSource, open_source

log = logging.getLogger(__name__)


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
    """The model with any head, and any draft model. They share the device's state. Give `spec` if it is read."""

    def typed(spec: ModelSpec) -> ModelSpec:
        """A draft may be saved in the other 16-bit type."""
        if not launcher:
            return spec
        return dataclasses.replace(spec, dtype="float16" if launcher.dtype == torch.float16 else "bfloat16")

    def opened(folder: Path, spec: ModelSpec) -> closing[WeightSource]:
        return closing(open_source(folder, typed(spec), device, settings.random_weights))

    def load(stage: str, settings: Settings, source: WeightSource, spec: ModelSpec) -> Decoder:
        context = make_context(settings, typed(spec), device, collectives, launcher, state)
        return build_decoder(context, typed(spec), source, lambda done: report(Progress(stage, done, len(spec.layers))))

    spec, speaks = spec or read_spec(folder), collectives.shard.rank == 0 and device.type != "meta"
    draft = _choose_draft(settings, folder, spec, speaks)
    specs, itemsize = [spec, layers_of(draft)] if draft else [spec], (launcher or ReferenceOps).dtype.itemsize
    state = DeviceState(step_limits(settings, specs, itemsize, isinstance(draft, PairedHeadSpec)), device)
    with opened(folder, spec) as source:
        decoder = load("weights", settings, source, spec)
        if isinstance(draft, MtpSpec):
            _add_built_in_head(decoder, draft, source)
    if not settings.draft or draft is None:
        return decoder, None
    with opened(Path(settings.draft), layers_of(draft)) as source:
        if isinstance(draft, ModelSpec):
            plain = replace(settings, lora=(), lora_folder=None, decode_weights=None)
            return decoder, load("draft", plain, source, draft)
        if launcher:
            check_supported(draft.model, settings.fp8_kv)
        decoder.draft_head = build_draft_head(decoder, draft, source)
        source.check_all_used()
    decoder.context.buffers.allocate()
    return decoder, None


def _choose_draft(settings: Settings, folder: Path, spec: ModelSpec, speaks: bool) -> ModelSpec | DraftHeadSpec | None:
    if not speculates(settings):
        return None
    if settings.draft:
        return read_draft(Path(settings.draft), spec)
    if settings.speculation == "lookup" or settings.random_weights or not (head := built_in_head(spec)):
        return None
    if holds_head(folder, head):
        return head
    if speaks:
        log.warning("drafting without a head: the checkpoint has no %s", head.projection)
    return None


def _add_built_in_head(decoder: Decoder, spec: MtpSpec, source: WeightSource) -> None:
    problem = ""
    try:
        decoder.draft_head = build_draft_head(decoder, spec, source)
    except (OarlockError, torch.OutOfMemoryError) as error:
        problem = str(error)
    _drop_head_if_any_rank_has(decoder, problem)
    decoder.context.buffers.allocate()


def _drop_head_if_any_rank_has(decoder: Decoder, problem: str) -> None:
    context = decoder.context
    if any(problems := context.collectives.exchange(bool(problem))):
        decoder.draft_head = None
        if context.shard.rank == problems.index(True) and context.buffers.device.type != "meta":
            log.warning("drafting without a head: %s", problem)


def add_self_draft(decoder: Decoder, spare: int) -> None:
    """If every rank has reason and room to. A built-in head that stays needs a copy of the LM head alone."""
    context, token_bytes = decoder.context, decoder.kv_cache.token_bytes
    copies_pay = not isinstance(context.ops, ReferenceOps)  # That holds every weight in float32.
    if isinstance(decoder.draft_head, MtpHead):
        lm_head, held = decoder.head.projection, decoder.draft_head.weight_bytes
        fits = leaves_pool_ample(context.settings, held + lm_head.draft_bytes, token_bytes, spare + held)
        _drop_head_if_any_rank_has(decoder, "" if fits else "it would leave too little memory for the KV pool")
        if decoder.draft_head and copies_pay:
            lm_head.add_draft()
            context.buffers.allocate()
    if decoder.draft_head:
        return
    share = decoder.draft_step_bytes / decoder.step_bytes if copies_pay else 1
    wanted = wants_self_draft(context.settings, decoder.draft_bytes, share, token_bytes, spare)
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
