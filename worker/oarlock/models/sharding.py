"""Which heads, MLP columns and vocabulary rows each rank holds. Splits may be uneven."""

from dataclasses import dataclass

from oarlock.core.arithmetic import ceil_div
from oarlock.models.spec import AttentionSpec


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

    def heads(self, spec: AttentionSpec) -> HeadShard:
        return HeadShard(self._share(spec.query_heads, unit=1), spec.query_heads // spec.kv_heads)

    def width(self, total: int) -> range:
        """This rank's part of an MLP or the vocabulary, cut at a usual quantization group where there are enough."""
        return self._share(total, unit=128 if total >= 128 * self.ranks else 8)

    def widest(self, total: int) -> int:
        return max(len(Shard(rank, self.ranks).width(total)) for rank in range(self.ranks))

    def _share(self, total: int, unit: int) -> range:
        each, extra = divmod(ceil_div(total, unit), self.ranks)
        start, stop = (min((rank * each + min(rank, extra)) * unit, total) for rank in (self.rank, self.rank + 1))
        return range(start, stop)
