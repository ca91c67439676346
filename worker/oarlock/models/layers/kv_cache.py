"""The keys and values of every layer that has its own."""

import torch

from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.limits import MAX_VERIFY_TOKENS
from oarlock.kernels.operands import Heads, KvPages
from oarlock.models.layers.context import RankContext
from oarlock.models.spec import ModelSpec


class KvCache:
    def __init__(self, context: RankContext, model: ModelSpec) -> None:
        self._backend = context.backend
        self._device = context.buffers.device
        self._dtype = torch.float8_e4m3fn if context.settings.fp8_kv else context.ops.dtype
        self._shapes: dict[int, tuple[int, int, int]] = {}
        self.specs = model.caches(context.shard, self._dtype.itemsize)
        self.layers: dict[int, KvPages] = {}

    def add_layer(self, index: int, heads: Heads) -> None:
        self._shapes[index] = len(heads.shard.kv), heads.spec.key_dim, heads.spec.value_dim

    @property
    def token_bytes(self) -> int:
        return sum(spec.token_bytes for spec in self.specs)

    def allocate(self, pages: int, zeroed: bool = False) -> None:
        """Past the pages come spare rows, one for each token of a verify step."""
        make = torch.zeros if zeroed else torch.empty
        for index, (count, *dims) in self._shapes.items():
            shapes = ((count, pages * PAGE_TOKENS + MAX_VERIFY_TOKENS, dim) for dim in dims)
            self.layers[index] = KvPages(*(make(shape, dtype=self._dtype, device=self._device) for shape in shapes))
        self._backend.speculation.bind_kv_cache(list(self.layers.values()))
        self._backend.state.spare_rows.fill_(pages * PAGE_TOKENS)
