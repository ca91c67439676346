"""A second cache group beside the full one: they agree on hits, and share the pool."""

import random

import pytest

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.requests import Request
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.groups.full import FullGroup
from oarlock.scheduler.cache.pages import page_count
from tests.scheduler.simulation import VOCABULARY, Simulation, run_alone

STEP_TOKENS = 48


class LastPageGroup(CacheGroup):
    """Needs only the page before the one that it writes, so it resumes only where a sequence once stood."""

    def __init__(self, pool):
        super().__init__(pool)
        self.tables = {}  # For each sequence, its pages by their place.

    def match(self, digests):
        for count in range(len(digests), 0, -1):
            if pages := self.prefixes.leading_pages([digests[count - 1]]):
                return Hit(count * PAGE_TOKENS, pages)
        return NO_HIT

    def missing(self, sequence, end, hit):
        if sequence in self.tables:
            return range(max(self.tables[sequence]) + 1, page_count(end))
        return range(hit.tokens // PAGE_TOKENS, page_count(min(end, hit.tokens + STEP_TOKENS)))

    def demand(self, sequence, end, hit):
        return len(self.missing(sequence, end, hit))

    def reserve(self, sequence, end, hit, plan):
        places = self.missing(sequence, end, hit)
        if table := self.tables.setdefault(sequence, {}):
            needed = min(sequence.planned, len(sequence.tokens) - 1) // PAGE_TOKENS - 1
            self.pool.release([table.pop(place) for place in list(table) if place < needed])
        table.update(enumerate(hit.pages, start=hit.tokens // PAGE_TOKENS - 1))
        table.update(zip(places, self.pool.take(len(places), None, 0), strict=True))
        return (max(table) + 1) * PAGE_TOKENS

    def advance(self, sequence, computed, digests):
        if (page := self.tables[sequence].get(len(digests) - 1)) is not None:
            self.prefixes.publish(digests[-1:], [page])

    def release(self, sequence):
        self.pool.release(list(self.tables.pop(sequence).values()))


def simulate(pages, **options):
    return Simulation(groups=(FullGroup, LastPageGroup), pages=pages, tokens=STEP_TOKENS, logits=40, **options)


def test_a_hit_is_the_longest_prefix_from_which_every_group_can_resume():
    simulation, text = simulate(200), list(range(VOCABULARY)) * 4
    for number, length in enumerate([40, 170, 120, 200]):
        simulation.run(Request(number, text[:length], 1))
    # The full group alone would give the third 112 tokens.
    assert [outputs[0].cached_tokens for outputs in simulation.outputs.values()] == [0, 32, 32, 160]


def test_a_long_prompt_fits_because_one_group_reserves_by_chunk():
    simulation, request = simulate(40), Request(0, [7] * 30 * PAGE_TOKENS, 20)
    simulation.run(request)
    assert simulation.tokens(request) == run_alone(request)[0]


@pytest.mark.parametrize("seed", range(30))
def test_two_groups_in_a_tight_pool_change_no_token_and_leak_nothing(seed):
    pick = random.Random(seed)
    simulation = simulate(pick.choice([24, 40]), speculation=["off", "always"][seed % 2])
    texts = [pick.choices(range(VOCABULARY), k=150) for _ in range(2)]
    requests = [
        Request(number, pick.choice(texts)[: pick.randint(1, 150)], pick.randint(1, 80)) for number in range(12)
    ]
    simulation.run(*requests)
    assert [simulation.tokens(request) for request in requests] == [run_alone(request)[0] for request in requests]
    assert simulation.scheduler.cache.used_pages == 0
