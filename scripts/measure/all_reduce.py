"""Stress-tests and times both all-reduces, in one process for each of this host's GPUs."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.multiprocessing.spawn import spawn

from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.engine.loading import make_context
from oarlock.engine.memory import step_limits
from oarlock.engine.peers import connect_peers, count_disagreements
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import ResidualUpdate
from oarlock.kernels.state import DeviceState
from oarlock.launch.transport import transport_environment
from oarlock.models.sharding import Shard
from oarlock.weights.sources.config import read_spec

_IN_A_GRAPH = 50


def measure_all_reduce(settings: Settings, trials: int) -> dict[str, float]:
    """Microseconds for one token, with its addition to the residual; and how many trials gave a wrong sum."""
    with tempfile.TemporaryDirectory() as scratch:
        spawn(_rank, (settings, trials, Path(scratch)), nprocs=settings.gpus)
        figures: dict[str, float] = json.loads(Path(scratch, "figures").read_text())
    return figures


def _rank(rank: int, settings: Settings, trials: int, scratch: Path) -> None:
    os.environ.update(transport_environment(rank, settings.share_gpu))
    spec, device = read_spec(Path(settings.model)), torch.device("cuda", 0 if settings.share_gpu else rank)
    torch.cuda.set_device(device)
    collectives = Collectives(Shard(rank, settings.gpus), device, str(scratch / "store"))
    launcher = Launcher(Gpu.of(device), getattr(torch, spec.dtype), scratch)
    context = make_context(
        settings, spec, device, collectives, launcher, DeviceState(step_limits(settings, [spec], 2), device)
    )
    torch.cuda.set_stream(context.buffers.compute_stream)
    connect_peers([context], spec.hidden)
    figures = {"wrong sums": float(sum(collectives.exchange(count_disagreements(context, spec.hidden, trials))))}
    residual, delta = torch.zeros(2, 1, spec.hidden, dtype=launcher.dtype, device=device)

    def work(by_peers: bool) -> None:
        for _ in range(_IN_A_GRAPH):
            if not by_peers:
                collectives.all_reduce(delta)
            context.ops.add_norm(residual, ResidualUpdate(delta, partial=by_peers), None, residual)

    graphs = {kind: context.backend.graphs.capture(partial(work, kind == "peer")) for kind in ("nccl", "peer")}
    for kind, replay in [*graphs.items()] * 2:  # The first launch uploads a graph, and brings the ranks into step.
        began = time.perf_counter()
        replay()
        torch.cuda.synchronize()
        figures[f"{kind} us"] = 1e6 * (time.perf_counter() - began) / _IN_A_GRAPH
    if rank == 0:
        (scratch / "figures").write_text(json.dumps(figures))
    collectives.exchange(0)  # No rank's inbox may go while another still writes to it.
    os._exit(0)  # NCCL's teardown can wait for ever on a graph that captured it, or on a peer that has left.
