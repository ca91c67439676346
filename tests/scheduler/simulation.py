"""A device whose KV cache holds a hash of each position's context, driven by the engine's loop."""

import random
from collections import defaultdict
from itertools import accumulate

from msgspec.structs import replace

from oarlock.core.cache import checkpoint_of
from oarlock.core.layout import PoolLayout
from oarlock.core.plan import (
    CONTINUE,
    NO_ADAPTER,
    NOT_DRAFTED,
    PAGE_TOKENS,
    REJECTED,
    STATE_TABLE,
    Segment,
    StepLimits,
    StepResult,
)
from oarlock.core.speculation import DRAFT, LOOKUP, Costs
from oarlock.engine.loop import StepLoop
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator

VOCABULARY = 50
ADAPTER_SLOTS = 2
POISON = 99  # A context that holds this token has no finite logits.
NAN = "NaN"
LAYOUTS = {
    "dense": PoolLayout(),
    "windows": PoolLayout((None, 40, 40)),
    "only-windows": PoolLayout((17,)),
    "recurrent": PoolLayout((None,), state_pages=5, snapshot_pages=3),
    "everything": PoolLayout((None, 64, 7, 64), state_pages=3, snapshot_pages=1),
}
# Like those of an 8B model in bf16, in milliseconds.
SELF_DRAFT = replace(DRAFT, seconds={1: 1.8, 8: 2.0, 16: 2.6})
COSTS = Costs({1: 5.0, 8: 5.2, 16: 5.7}, {8: 5.3, 16: 5.8, 32: 6.2}, 4e-5, (LOOKUP, SELF_DRAFT))


def keys(tokens, variant):
    """Like real keys, each depends on every token up to its own, and on the adapter and the RoPE frequencies."""
    return list(accumulate(tokens, lambda key, token: hash((key, token, variant)), initial=0))[1:]


def rate(context_keys):
    """The next token, and a logprob."""
    state = hash(tuple(context_keys))
    return state % VOCABULARY, -(state % 1009) / 100


def run_alone(request, long_rope_after=None):
    """The tokens, logprobs and finish of a plain sequential run."""
    prompt, tokens, logprobs = request.token_ids, [], []
    while len(tokens) < (len(prompt) - 1 if request.score else request.max_tokens):
        context = prompt[: len(tokens) + 1] if request.score else prompt + tokens
        if POISON in context:
            return tokens, logprobs, "non_finite"
        long_rope = long_rope_after is not None and len(prompt if request.score else context) > long_rope_after
        token, logprob = rate(keys(context, (request.adapter, long_rope)))
        tokens.append(prompt[len(context)] if request.score else token)
        logprobs.append(logprob)
        if token in request.stop_token_ids and not request.score:
            return tokens, logprobs, "stop"
    return tokens, logprobs, "length"


class Slot:
    def __init__(self, admission, variant):
        self.admission, self.variant = admission, variant
        self.tokens = list(admission.token_ids)
        self.keys = []  # What a sequential run would have, for the positions computed so far.
        self.length = admission.origin
        self.tables = defaultdict(dict)
        self.snapshot = None
        self.tenant = 100 * admission.sampling.seed  # It marks what it writes, so that a read of another's is seen.

    @property
    def pages(self):
        return list(self.tables[0].values())

    def compute(self, start, end):
        del self.keys[start:]
        for token in self.tokens[len(self.keys) : end]:
            self.keys.append(hash((self.keys[-1] if self.keys else 0, token, self.variant)))


class Device:
    """Its pages say what they hold, and it checks every read against a sequential run."""

    def __init__(self, limits, pages, context_per_token):
        self.limits, self.layout = limits, limits.layout
        self.context_per_token = context_per_token
        self.slots = {}
        self.acceptance, self.luck = 0.7, random.Random(0)
        self.overconfident = False  # The draft is sure of every token.
        self.drafted = []  # For each verify step, the draft's passes.
        self.adapters = {NO_ADAPTER: None}
        self.memory = [[None] * PAGE_TOKENS for _ in range(pages)]
        self.held = {}  # By a plan's id, where that is checked: the pages that sequences held when it was made.
        self.readable = range(pages)
        self.writers = {}  # By page, the slot that has written it in this step.

    def run(self, plan):
        self.check_limits(plan.segments)
        self.writers.clear()
        self.readable = self.held.pop(id(plan), self.readable)
        self.apply(plan)
        if plan.verify:
            return self.run_verify(plan.segments, plan.verify)
        # As on a GPU, every segment writes its keys before any segment attends.
        segments = [(self.slots[segment.slot], segment) for segment in plan.segments]
        finite = [self.write(slot, segment) for slot, segment in segments]
        result = StepResult([], [], {})
        for (slot, segment), state_is_finite in zip(segments, finite, strict=True):
            keys_are_finite = self.attend(slot, slot.length - segment.count)
            for position in range(slot.length - segment.logits, slot.length):
                self.sample(slot, position, result, state_is_finite and keys_are_finite)
        return result

    def apply(self, plan):
        for load in plan.adapter_loads:
            assert 0 <= load.adapter_slot < ADAPTER_SLOTS
            self.adapters[load.adapter_slot] = load.adapter
        for admission in plan.admissions:
            assert 0 <= admission.slot < self.limits.slots
            self.slots[admission.slot] = Slot(admission, (self.adapters[admission.adapter], admission.long_rope))
        for grant in plan.grants:
            table = self.slots[grant.slot].tables[grant.table]
            assert grant.index not in table
            table.update(enumerate(grant.pages, start=grant.index))
        for copy in plan.copies:
            for source, target in zip(copy.sources, copy.targets, strict=True):
                self.memory[target] = self.memory[source].copy()
        for snapshot in plan.snapshots:
            assert snapshot.position % 64 == 0
            self.slots[snapshot.slot].snapshot = snapshot
        for rewind in plan.rewinds:
            self.slots[rewind.slot].length = rewind.length
            del self.slots[rewind.slot].tokens[rewind.length + 1 :]

    def propose(self, segments, floor):
        """For each segment, the chance of each token that is drafted. Most are certain, and the rest a toss-up."""
        chances, confidences = [[] for _ in segments], [float(segment.count > 1) for segment in segments]
        while any(confidences):
            for index, segment in enumerate(segments):
                if len(chances[index]) < segment.count - 1:
                    chance = min(0.5, self.acceptance) if self.luck.random() < 2 * (1 - self.acceptance) else 1
                    chances[index].append(chance)
                    confidences[index] *= 1 if self.overconfident else max(chance, 0.5)
                confidences[index] *= len(chances[index]) < segment.count - 1
            if sum(confidences) <= floor * len(segments):
                break
        return chances

    def run_verify(self, segments, verify):
        """An accepted draft token is a plain step. A rejected one leaves rubbish in the cache."""
        result, drafts = StepResult([], [], {}), self.propose(segments, verify.confidence_floor)
        self.drafted.append(max(map(len, drafts)) if verify.proposer == DRAFT.name else 0)
        for segment, chances in zip(segments, drafts, strict=True):
            slot, accepted = self.slots[segment.slot], True
            length = slot.length
            assert slot.length + segment.count < self.limits.max_context
            for position, chance in enumerate([*chances, 0], start=slot.length):
                if accepted:
                    finite = self.write(slot, Segment(segment.slot, CONTINUE, 1, 1), final=length)
                    self.sample(slot, position, result, self.attend(slot, position) and finite)
                    accepted = result.token_ids[-1] >= 0 and self.luck.random() < chance
                else:
                    self.store(slot, position, None)
                    result.token_ids.append(REJECTED)
                    result.logprobs.append(0)
            undrafted = segment.count - 1 - len(chances)
            result.token_ids.extend([NOT_DRAFTED] * undrafted)
            result.logprobs.extend([0] * undrafted)
        return result

    def check_limits(self, segments):
        assert len({segment.slot for segment in segments}) == len(segments) > 0
        assert all(segment.count >= 1 for segment in segments)
        assert sum(segment.count for segment in segments) <= self.limits.tokens
        assert sum(segment.logits for segment in segments) <= self.limits.logits
        chunks = [segment for segment in segments if segment.start != CONTINUE]
        assert segments[len(segments) - len(chunks) :] == chunks
        cost = sum(
            segment.count * (1 + (segment.start + segment.count / 2) / self.context_per_token) for segment in chunks
        )
        assert cost <= self.limits.tokens * (2.0 if len(chunks) == len(segments) else 1.05) + 1e-6 or [
            segment.count for segment in chunks
        ] == [1]

    def writable(self, slot, page):
        assert self.writers.setdefault(page, slot) is slot
        return self.memory[page]

    def store(self, slot, position, key):
        for table in range(len(self.layout.windows)):
            page = self.writable(slot, slot.tables[table][position // PAGE_TOKENS])
            page[position % PAGE_TOKENS] = key and (NAN if key is NAN else key + table + slot.tenant)

    def write(self, slot, segment, final=None):
        """Says whether any recurrent state is finite. Poison spoils the whole segment, as masked values can."""
        start = slot.length
        assert segment.start in (CONTINUE, start)
        slot.length = start + segment.count
        assert slot.length <= len(slot.tokens) and slot.length < self.limits.max_context
        assert segment.logits == (segment.count if slot.admission.score else slot.length == len(slot.tokens))
        slot.compute(start, slot.length)
        spoiled = POISON in slot.tokens[: slot.length]
        for position in range(start, slot.length):
            self.store(slot, position, NAN if spoiled else slot.keys[position])
        return self.recur(slot, start, final or slot.length, spoiled) if self.layout.state_pages else True

    def recur(self, slot, start, final, spoiled):
        """The ring's pages hold the checkpoint's position, and whose they are."""
        pages = [self.writable(slot, page) for page in slot.tables[STATE_TABLE].values()]
        assert len(pages) == self.layout.state_pages
        checkpoint, ring = pages[: self.layout.snapshot_pages], pages[self.layout.snapshot_pages :]

        def state(position):
            return [
                [NAN if spoiled else slot.keys[position - 1] + part + slot.tenant] * PAGE_TOKENS
                for part in range(len(checkpoint))
            ]

        if start == slot.admission.origin:
            for page in ring:
                page[:2] = slot, start
        at = ring[0][1]
        assert all(page[:2] == [slot, at] for page in ring) and at <= start
        spoiled = spoiled or (at > 0 and checkpoint[0][0] is NAN)
        assert spoiled or at == 0 or checkpoint == state(at)
        if (snapshot := slot.snapshot) and start <= snapshot.position < slot.length:
            for page, content in zip(snapshot.pages, state(snapshot.position), strict=True):
                self.writable(slot, page)[:] = content
        if checkpoint_of(final) > at:
            ring[0][1] = at = checkpoint_of(final)
            for page, content in zip(checkpoint, state(at), strict=True):
                page[:] = content
        for page in ring:
            page[1] = at
        assert slot.length - at <= 2 * PAGE_TOKENS
        return not spoiled

    def attend(self, slot, start):
        """Says whether all that it read is finite."""
        finite = True
        for table, window in enumerate(self.layout.windows):
            first = max(start + 1 - window, 0) // PAGE_TOKENS * PAGE_TOKENS if window else 0
            pages = [slot.tables[table][position // PAGE_TOKENS] for position in range(first, slot.length, PAGE_TOKENS)]
            assert all(page in self.readable for page in pages)
            found = [key for page in pages for key in self.memory[page]]
            for key, right in zip(found, slot.keys[first : slot.length], strict=False):
                if key != right + table + slot.tenant:
                    assert key is NAN, "a page does not hold what the sequence computed"
                    finite = False
        return finite

    def sample(self, slot, position, result, finite):
        token, logprob = rate(slot.keys[: position + 1])
        if slot.admission.score:
            token = slot.tokens[position + 1]
        else:
            slot.tokens.append(token)
        if slot.admission.sampling.logprobs:
            result.top_logprobs[len(result.token_ids)] = [(token, logprob)]
        result.token_ids.append(token if finite else -1)
        result.logprobs.append(logprob)


class Simulation:
    def __init__(
        self,
        *,
        slots=4,
        tokens=64,
        logits=8,
        pages=32,
        prefix_cache=True,
        context_per_token=1e9,
        long_rope_after=None,
        speculation="off",
        costs=COSTS,
        layout="dense",
        max_context=None,
        check_holding=False,
    ):
        limits = StepLimits(slots, tokens, logits, max_context or pages * PAGE_TOKENS, LAYOUTS[layout])
        speculator = None if speculation == "off" else Speculator(costs, speculation == "always")
        cache = CacheManager(limits, pages, prefix_cache)
        self.scheduler = Scheduler(limits, cache, context_per_token, ADAPTER_SLOTS, long_rope_after, speculator)
        self.device = Device(limits, pages, context_per_token)
        self.plans = []
        self.outputs = defaultdict(list)
        self.loop = StepLoop(self.scheduler, self.launch, lambda: self.device.run(self.loop.in_flight[0]))
        self.check_holding = check_holding

    def launch(self, plan):
        self.plans.append(plan)
        if self.check_holding:
            pool = self.scheduler.cache._pool
            firsts = filter(pool.is_held, range(pool.size))
            self.device.held[id(plan)] = {page for first in firsts for page in pool.bundles.get(first, [first])}

    def record(self, committed):
        for output in committed.outputs if committed else ():
            self.outputs[output.id].append(output)

    def commit(self):
        self.record(self.loop.commit())

    def step(self):
        self.record(committed := self.loop.step())
        assert committed or self.loop.in_flight or self.scheduler.idle, "requests wait, yet nothing runs"

    def run(self, *requests):
        for request in requests:
            self.scheduler.submit(request)
        for _ in range(50_000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("the scheduler never went idle")

    def tokens(self, request):
        return [token for output in self.outputs[request.id] for token in output.token_ids]
