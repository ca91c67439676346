"""Turns on the all-reduce over peer memory, once it has agreed with NCCL."""

from collections.abc import Sequence

import torch

from oarlock.core.errors import StartupError
from oarlock.kernels.cuda.ops import CudaOps
from oarlock.kernels.cuda.peers import Peers
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS
from oarlock.kernels.operands import ResidualUpdate
from oarlock.models.layers.context import RankContext

_PATIENCE = 4  # Times --hang-seconds, so that the driver is the first to give up.
_START_UP_CHECKS = 4


def connect_peers(contexts: Sequence[RankContext], hidden: int) -> None:
    """The contexts are one rank's, for models of up to that width."""
    first = contexts[0]
    backends = [context.ops for context in contexts if isinstance(context.ops, CudaOps)]
    if not backends:
        raise StartupError("--all-reduce peer needs GPUs")
    shard, patience = first.shard, _PATIENCE * first.settings.hang_seconds
    try:
        peers = Peers.connect(
            first.buffers.device, shard.rank, shard.ranks, hidden, patience, first.collectives.exchange
        )
    except RuntimeError as error:
        raise StartupError(
            f"--all-reduce peer needs GPUs of one host that reach each other's memory: {error}"
        ) from error
    for ops in backends:
        ops.use_peers(peers)
    if any(first.collectives.exchange(count_disagreements(first, hidden, _START_UP_CHECKS))):
        raise StartupError("--all-reduce peer gave other sums than NCCL on these GPUs")


def count_disagreements(context: RankContext, hidden: int, trials: int) -> int:
    """Adds small integers both ways, whose sums are exact in any order."""
    device, dtype = context.buffers.device, context.ops.dtype
    generator = torch.Generator(device).manual_seed(context.shard.rank)
    sizes = [(PEER_ALL_REDUCE_TOKENS + 11 * trial - 1) % PEER_ALL_REDUCE_TOKENS + 1 for trial in range(trials)]
    parts = [torch.randint(-8, 9, (size, hidden), generator=generator, device=device).to(dtype) for size in sizes]
    sums = [torch.zeros_like(part) for part in parts]
    for part, total in zip(parts, sums, strict=True):  # With nothing between them to keep the ranks in step.
        context.ops.add_norm(total, ResidualUpdate(part, partial=True), None, total)
    for part in parts:
        context.collectives.all_reduce(part)
    return sum(not torch.equal(part, total) for part, total in zip(parts, sums, strict=True))
