"""Turns on the all-reduce over peer memory, once it has given exact sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.core.errors import StartupError
from oarlock.kernels.cuda.ops import CudaOps
from oarlock.kernels.cuda.peers import Peers
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS
from oarlock.kernels.operands import ResidualUpdate
from oarlock.models.layers.context import RankContext

_PATIENCE = 4  # Times --hang-seconds, so that the driver is the first to give up.
_START_UP_TOKENS = (PEER_ALL_REDUCE_TOKENS, 11, 22, 1)


def connect_peers(contexts: Sequence[RankContext], hidden: int) -> None:
    """The contexts are one rank's, for models of up to that width."""
    first = contexts[0]
    backends = [context.ops for context in contexts if isinstance(context.ops, CudaOps)]
    if not backends:
        raise StartupError("--all-reduce peer needs GPUs")
    shard, patience = first.shard, _PATIENCE * first.settings.hang_seconds
    try:
        peers = Peers.connect(first.buffers.device, shard, hidden, patience, first.collectives.exchange)
    except RuntimeError as error:
        raise StartupError(
            f"--all-reduce peer needs GPUs of one host that reach each other's memory: {error}"
        ) from error
    for ops in backends:
        ops.use_peers(peers)
    if any(first.collectives.exchange(count_wrong_sums(first, hidden, _START_UP_TOKENS, by_peers=True))):
        raise StartupError("--all-reduce peer gave wrong sums on these GPUs")


def add_across_ranks(context: RankContext, residual: Tensor, delta: Tensor, by_peers: bool) -> None:
    if not by_peers:
        context.collectives.all_reduce(delta)
    context.ops.add_norm(residual, ResidualUpdate(delta, exchanged=not by_peers, partial=by_peers), None, residual)


def count_wrong_sums(context: RankContext, hidden: int, sizes: Sequence[int], by_peers: bool) -> int:
    """Adds small integers, whose sums are exact in any order. Each rank can work out what the others send."""
    device, dtype, shard = context.buffers.device, context.ops.dtype, context.shard
    rows, columns = torch.arange(sum(sizes), device=device)[:, None], torch.arange(hidden, device=device)
    keys = (rows * 7919 + columns * 31 + rows * columns % 251).int()

    def part_of(rank: int) -> Tensor:
        return ((keys + rank) * (2 * rank + 1) % 257 % 17 - 8).to(dtype)

    parts, sums = part_of(shard.rank), torch.zeros_like(keys, dtype=dtype)
    # Nothing comes between them to keep the ranks in step.
    for part, total in zip(parts.split(list(sizes)), sums.split(list(sizes)), strict=True):
        add_across_ranks(context, total, part, by_peers)
    for rank in range(shard.ranks):
        sums -= part_of(rank)
    return int(sums.count_nonzero())
