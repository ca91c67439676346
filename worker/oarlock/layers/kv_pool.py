"""The keys and values of every layer that has its own."""

import torch

from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.operands import Heads, KvPages
from oarlock.layers.context import RankContext


class KvPool:
    def __init__(self, context: RankContext) -> None:
        self._device = context.buffers.device
        self._dtype = torch.float8_e4m3fn if context.settings.fp8_kv else context.backend.dtype
        self._shapes: dict[int, tuple[int, int, int]] = {}
        self.layers: dict[int, KvPages] = {}

    def add_layer(self, index: int, heads: Heads) -> None:
        self._shapes[index] = len(heads.shard.kv), heads.spec.key_dim, heads.spec.value_dim

    @property
    def token_bytes(self) -> int:
        return sum(count * (keys + values) for count, keys, values in self._shapes.values()) * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        for index, (count, *dims) in self._shapes.items():
            shapes = ((count, pages * PAGE_TOKENS, dim) for dim in dims)
            self.layers[index] = KvPages(
                *(torch.empty(shape, dtype=self._dtype, device=self._device) for shape in shapes)
            )
