"""How caches of every kind are cut into equal pages."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest

from oarlock.core.cache import PAGE_TOKENS, KvSpec, StatePart, StateSpec
from oarlock.core.errors import StartupError
from oarlock.core.layout import lay_out


def random_spec(pick):
    if pick.random() < 0.3:
        sizes = [pick.choice([24, 4608, 65536]) for _ in range(3)]
        return StateSpec(tuple(StatePart(pick.randint(1, 9), size, at < 2) for at, size in enumerate(sizes)))
    return KvSpec(pick.randint(1, 4), (pick.choice([24, 64, 256]),) * 2, 2, pick.choice([None, 40, 40, 100, 5000]))


@pytest.mark.parametrize("seed", range(50))
def test_no_two_blocks_overlap_and_each_is_in_pages_of_its_kind(seed):
    pick = random.Random(seed)
    specs = [random_spec(pick) for _ in range(pick.randint(1, 12))]
    layout, spans = lay_out([specs], 1000), defaultdict(list)
    for spec, place in zip(specs, layout.places, strict=True):
        if isinstance(spec, KvSpec):
            assert layout.windows[place.table] == (spec.window if spec.window != 5000 else None)
            assert not layout.page_major or layout.page_bytes % (spec.dims[0] * spec.itemsize) == 0
            spans["table", place.table].append((place.offset, place.offset + PAGE_TOKENS * spec.token_bytes))
            continue
        for part, (column, first, size) in zip(spec.parts, place, strict=True):
            for number in range(first, first + part.count):
                page, within = divmod(number, layout.page_bytes // size)
                assert column + page < layout.state_pages and (column + page < layout.snapshot_pages) == part.snapshot
                spans["state", column + page].append((within * size, within * size + part.nbytes))
    for each in map(sorted, spans.values()):
        assert all(start % 16 == 0 and end <= layout.page_bytes for start, end in each)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(each))


def test_latent_attention_beside_another_kind_of_page_is_refused():
    with pytest.raises(StartupError, match="--draft cannot pair latent attention"):
        lay_out([[KvSpec(1, (64, 512), 2), KvSpec(1, (64, 64), 2, window=8)]], 1000)
