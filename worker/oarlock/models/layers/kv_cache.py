"""The pool's memory, as each layer sees it: pages of keys and values, or the pieces of a recurrent state."""

from itertools import groupby

import torch
from torch import Tensor

from oarlock.core.cache import PAGE_TOKENS, KvSpec, StateSpec
from oarlock.core.layout import KvPlace, PiecePlace, Place
from oarlock.kernels.operands import KvPages, StatePieces
from oarlock.kernels.state import SPARE_PAGES
from oarlock.models.layers.context import RankContext
from oarlock.models.spec import ModelSpec


class KvCache:
    """One model's. `layers` and `states` are by layer, and empty until `allocate`."""

    def __init__(self, context: RankContext, model: ModelSpec) -> None:
        self._backend = context.backend
        self._device = context.buffers.device
        self._dtype = torch.float8_e4m3fn if context.settings.fp8_kv else context.ops.dtype
        self.specs = model.caches(context.shard, self._dtype.itemsize)
        self.layout = context.limits.layout
        self.layers: dict[int, KvPages] = {}
        self.states: dict[int, list[StatePieces]] = {}
        self.pool = torch.empty(0)  # uint8 [pages, page bytes], where the layout is page-major.

    @property
    def token_bytes(self) -> int:
        """What each further position of a long context takes, a draft model's part included."""
        return self.layout.page_bytes // PAGE_TOKENS

    def allocate(self, pages: int, draft: "KvCache | None" = None) -> None:
        """For a draft model or head too. Past the pages come spare ones, for the tokens of a verify step."""
        layout, state = self.layout, self._backend.state
        tables = len(layout.windows)
        total = pages + tables * SPARE_PAGES
        if layout.page_major:
            self.pool = torch.empty(total, layout.page_bytes, dtype=torch.uint8, device=self._device)
        self._bind(self.pool, total, layout.places[: len(self.specs)])
        self._backend.speculation.bind_kv_cache(list(self.layers.values()))
        if draft:
            draft._bind(self.pool, total, layout.places[len(self.specs) :])
            for each in draft.layers.values():  # It may lack a position, which must not be NaN.
                each.keys.zero_()
                each.values.zero_()
        state.page_tables[:, -1, :SPARE_PAGES] = torch.arange(pages, total).view(tables, SPARE_PAGES)
        state.spare_rows.fill_(state.limits.slots * state.table_width * PAGE_TOKENS if state.limits.alternates else -1)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """With one copy for each run that is consecutive on both sides."""
        moves = enumerate(zip(sources, targets, strict=True))
        for _, run in groupby(moves, lambda move: (move[1][0] - move[0], move[1][1] - move[0])):
            (_, (source, target)), *rest = run
            self.pool[target : target + 1 + len(rest)].copy_(self.pool[source : source + 1 + len(rest)])

    def _bind(self, pool: Tensor, pages: int, places: tuple[Place, ...]) -> None:
        for (layer, spec), place in zip(self.specs.items(), places, strict=True):
            if isinstance(place, KvPlace):
                assert isinstance(spec, KvSpec)
                self.layers[layer] = self._pages(pool, pages, spec, place)
            else:
                assert isinstance(spec, StateSpec)
                self.states[layer] = [self._pieces(pool, each) for each in place]

    def _pages(self, pool: Tensor, pages: int, spec: KvSpec, place: KvPlace) -> KvPages:
        if self.layout.page_major:
            sizes = [spec.heads * PAGE_TOKENS * dim for dim in spec.dims]
            ours = pool[:, place.offset : place.offset + PAGE_TOKENS * spec.token_bytes].view(self._dtype)
            keys, values = (
                part.unflatten(1, (spec.heads, PAGE_TOKENS, -1)).transpose(0, 1) for part in ours.split(sizes, dim=1)
            )
        else:
            shapes = ((spec.heads, pages, PAGE_TOKENS, dim) for dim in spec.dims)
            keys, values = (torch.empty(shape, dtype=self._dtype, device=self._device) for shape in shapes)
        return KvPages(keys, values, self._backend.state.page_tables[place.table])

    def _pieces(self, pool: Tensor, place: PiecePlace) -> StatePieces:
        table = self._backend.state.state_table[:, place.column :]
        return StatePieces(pool, table, self.layout.state_pages, place.first, place.piece_bytes)
