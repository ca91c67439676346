"""The tensor-parallel splits that blocks make their shard rules from. Splits may be uneven."""

from dataclasses import dataclass

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import StartupError


@dataclass(frozen=True, slots=True)
class HeadShard:
    """A rank's query heads, and the KV heads they read. A KV head at either end may serve other ranks too."""

    queries: range
    group: int  # Query heads to a KV head, in the whole model.

    @property
    def kv(self) -> range:
        return range(self.queries.start // self.group, (self.queries.stop - 1) // self.group + 1)

    @property
    def skew(self) -> int:
        """Local query head h reads local KV head (h + skew) // group."""
        return self.queries.start % self.group


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def heads(self, query_heads: int, kv_heads: int) -> HeadShard:
        return HeadShard(self.share(query_heads), query_heads // kv_heads)

    def width(self, total: int) -> range:
        """This rank's part of an MLP or the vocabulary, cut at a usual quantization group where there are enough."""
        return self.share(total, unit=128 if total >= 128 * self.ranks else 8)

    def widest(self, total: int) -> int:
        return max(len(Shard(rank, self.ranks).width(total)) for rank in range(self.ranks))

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of any count, cut at multiples of `unit`. Earlier ranks take what is left over."""
        each, extra = divmod(ceil_div(total, unit), self.ranks)
        start, stop = (min((rank * each + min(rank, extra)) * unit, total) for rank in (self.rank, self.rank + 1))
        return range(start, stop)


def head_elements(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)


def check_width(total: int, ranks: int) -> None:
    if not Shard(ranks - 1, ranks).width(total):
        raise StartupError(f"--gpus {ranks} is too many for an MLP or vocabulary of width {total}")


def check_heads(query_heads: int, ranks: int) -> None:
    if ranks > query_heads:
        raise StartupError(f"--gpus {ranks} exceeds the model's {query_heads} query heads")
