"""A rank's whole life."""

import gc
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import torch
from msgspec.structs import replace
from torch._C._distributed_c10d import Store, TCPStore

from oarlock.comm.channel import Channel, ChannelClosed, Listener
from oarlock.comm.collectives import Collectives
from oarlock.core.errors import StartupError
from oarlock.core.messages import Progress, ToReplica
from oarlock.core.settings import RankConfig
from oarlock.engine.control import Control
from oarlock.engine.grammar.manager import GrammarManager
from oarlock.engine.grammar.messages import Setup
from oarlock.engine.loading import load_model, make_cache, start_runner
from oarlock.engine.roles import ToFollower, follow, lead
from oarlock.models.sharding import Shard
from oarlock.models.spec import ModelSpec
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.weights.sources.pinned import check_unchanged

_CONNECT_SECONDS = 60
_ATTENTION_SLOWDOWN = 1.5  # Prefill attention reaches this much less of the GPU's arithmetic than the matmuls do.


def run_rank(config: RankConfig, control: Control) -> None:
    """Returns when the driver, or the leader, closes its channel."""
    device = torch.device(config.device)
    with torch.inference_mode(), suppress(ChannelClosed), ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        collectives = Collectives(Shard(config.rank, config.settings.gpus), device, _store(config))
        _serve(config, control, collectives, stack)


def _store(config: RankConfig) -> Store | str:
    if not (bound := config.store_socket):
        return config.store_path
    leads = config.rank == 0
    descriptor = bound.descriptor if leads else None
    return TCPStore(config.leader_host, bound.port, config.settings.gpus, leads, master_listen_fd=descriptor)


def _serve(config: RankConfig, control: Control, collectives: Collectives, stack: ExitStack) -> None:
    # A failing rank leaves these channels open: the launcher then reports its error, and not that of a peer.
    upstream, followers = _connect(config, collectives)

    def report(progress: Progress) -> None:
        if config.rank == 0:
            upstream.send(progress)

    try:
        decoder, draft = load_model(config, collectives, report)
        for folder in filter(None, (config.folder, config.settings.draft)):
            check_unchanged(Path(folder))
        control.spec = decoder.spec
        buffers = stack.enter_context(closing(decoder.context.buffers))
        stack.enter_context(buffers.on(buffers.compute_stream))
        runner, ready = start_runner(config, decoder, draft, report)
        costs = runner.measure_costs()
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{config.device} has too little free memory for this model: {error}") from error
    gc.freeze()  # A full collection over torch's objects would stall every stream.
    control.report_memory(*_memory(torch.device(config.device)))
    if config.rank > 0:
        follow(upstream, runner, control)
    limits = replace(decoder.context.backend.state.limits, max_context=ready.max_context)
    scheduler = Scheduler(
        limits,
        make_cache(decoder, runner.pages),
        _context_per_token(decoder.spec),
        config.settings.adapter_slots,
        decoder.spec.long_rope_after,
        Speculator(costs, forced=config.settings.speculation == "always") if costs else None,
    )
    setup = Setup(config.token_limit, config.eos_ids, config.settings.most_requests, config.settings.hang_seconds / 2)
    grammars = stack.enter_context(closing(GrammarManager(setup, config.vocabulary, scheduler, runner)))
    upstream.send(ready)
    lead(upstream, followers, scheduler, runner, grammars, control)


def _connect(config: RankConfig, collectives: Collectives) -> tuple[Channel, list[Channel]]:
    """The channel that this rank takes orders from, and those it gives orders to."""
    if config.rank > 0:
        return Channel.connect((config.leader_host, collectives.exchange(0)[0]), config.secret, ToFollower), []
    with closing(Listener(config.secret, config.leader_host)) as listener:
        collectives.exchange(listener.address[1])
        followers = [listener.accept(None, _CONNECT_SECONDS) for _ in range(1, config.settings.gpus)]
    return Channel.connect(config.driver_address, config.secret, ToReplica), followers


def _memory(device: torch.device) -> tuple[int, int]:
    """Bytes in use, and in all."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total


def _context_per_token(spec: ModelSpec) -> float:
    """The context at which a token's attention takes as long as its matmuls."""
    cost = spec.cost
    return cost.token_macs / max(cost.context_macs, 1) / _ATTENTION_SLOWDOWN
