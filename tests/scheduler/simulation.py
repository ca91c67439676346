"""A device whose KV cache holds a hash of each position's context, and a loop that drives it as the engine does."""

import random
from collections import defaultdict, deque
from itertools import accumulate

from oarlock.core.plan import (
    CONTINUE,
    NO_ADAPTER,
    NOT_DRAFTED,
    PAGE_TOKENS,
    REJECTED,
    Costs,
    Segment,
    StepLimits,
    StepResult,
)
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator

VOCABULARY = 50
ADAPTER_SLOTS = 2
POISON = 99  # A context that holds this token has no finite logits.
# Like those of an 8B model in bf16, in milliseconds.
COSTS = Costs({1: 5.0, 8: 5.2, 16: 5.7}, {1: 1.8, 8: 2.0, 16: 2.6}, {8: 5.3, 16: 5.8, 32: 6.2}, 4e-5, True, True)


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
    def __init__(self, admission):
        self.admission = admission
        self.tokens = list(admission.token_ids)
        self.length = None
        self.pages = []

    def cell(self, position):
        return self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS


class Device:
    def __init__(self, limits, pages, context_per_token):
        self.limits = limits
        self.context_per_token = context_per_token
        self.slots = {}
        self.acceptance, self.luck = 0.7, random.Random(0)
        self.overconfident = False  # The draft is sure of every guess.
        self.drafted = []  # For each round, the draft's passes.
        self.adapters = {NO_ADAPTER: None}
        self.kv = [-1] * (pages * PAGE_TOKENS)

    def run(self, plan):
        self.check_limits(plan.segments)
        for load in plan.adapter_loads:
            assert 0 <= load.slot < ADAPTER_SLOTS
            self.adapters[load.slot] = load.adapter
        for admission in plan.admissions:
            assert 0 <= admission.slot < self.limits.slots
            self.slots[admission.slot] = Slot(admission)
        for grant in plan.grants:
            pages = self.slots[grant.slot].pages
            assert grant.index == len(pages)
            pages += grant.pages
        for rewind in plan.rewinds:
            self.slots[rewind.slot].length = rewind.length
            del self.slots[rewind.slot].tokens[rewind.length + 1 :]
        if plan.verify:
            return self.run_round(plan.segments, plan.verify)
        # As on a GPU, every row writes its keys before any row attends.
        rows = [(self.slots[row.slot], row) for row in plan.segments]
        written = [cell for slot, row in rows for cell in self.write(slot, row)]
        assert len(written) == len(set(written))
        result = StepResult([], [], {})
        for slot, row in rows:
            for position in range(slot.length - row.logits, slot.length):
                self.sample(slot, position, result)
        return result

    def guess(self, rows, floor):
        """For each row, the chance of each guess that is made. Most guesses are certain, and the rest a toss-up."""
        chances, confidences = [[] for _ in rows], [float(row.count > 1) for row in rows]
        while any(confidences):
            for index, row in enumerate(rows):
                if len(chances[index]) < row.count - 1:
                    chance = min(0.5, self.acceptance) if self.luck.random() < 2 * (1 - self.acceptance) else 1
                    chances[index].append(chance)
                    confidences[index] *= 1 if self.overconfident else max(chance, 0.5)
                confidences[index] *= len(chances[index]) < row.count - 1
            if sum(confidences) <= floor * len(rows):
                break
        return chances

    def run_round(self, rows, round):
        """A right guess is a plain step. A wrong one leaves rubbish in the cache."""
        result, guesses = StepResult([], [], {}), self.guess(rows, round.confidence_floor)
        self.drafted.append(max(map(len, guesses)) if round.proposer == "draft" else 0)
        for row, chances in zip(rows, guesses, strict=True):
            slot, right = self.slots[row.slot], True
            assert slot.length + row.count < self.limits.max_context
            for position, chance in enumerate([*chances, 0], start=slot.length):
                if right:
                    list(self.write(slot, Segment(row.slot, CONTINUE, 1, 1)))
                    self.sample(slot, position, result)
                    right = result.token_ids[-1] >= 0 and self.luck.random() < chance
                else:
                    self.kv[slot.cell(position)] = -1
                    result.token_ids.append(REJECTED)
                    result.logprobs.append(0)
            unmade = row.count - 1 - len(chances)
            result.token_ids.extend([NOT_DRAFTED] * unmade)
            result.logprobs.extend([0] * unmade)
        return result

    def check_limits(self, rows):
        assert len({row.slot for row in rows}) == len(rows) > 0
        assert all(row.count >= 1 for row in rows)
        assert sum(row.count for row in rows) <= self.limits.tokens
        assert sum(row.logits for row in rows) <= self.limits.logits
        chunks = [row for row in rows if row.start != CONTINUE]
        assert rows[len(rows) - len(chunks) :] == chunks
        cost = sum(row.count * (1 + (row.start + row.count / 2) / self.context_per_token) for row in chunks)
        assert cost <= self.limits.tokens * (1.25 if len(chunks) == len(rows) else 1.05) + 1e-6 or [
            row.count for row in chunks
        ] == [1]

    def write(self, slot, row):
        start = slot.length if row.start == CONTINUE else row.start
        assert slot.length in (None, start)
        slot.length = start + row.count
        assert slot.length <= len(slot.tokens) and slot.length < self.limits.max_context
        assert row.logits == (row.count if slot.admission.score else slot.length == len(slot.tokens))
        variant = self.adapters[slot.admission.adapter], slot.admission.long_rope
        for position in range(start, slot.length):
            previous = self.kv[slot.cell(position - 1)] if position else 0
            self.kv[slot.cell(position)] = hash((previous, slot.tokens[position], variant))
            yield slot.cell(position)

    def sample(self, slot, position, result):
        token, logprob = rate(self.kv[slot.cell(earlier)] for earlier in range(position + 1))
        if slot.admission.score:
            token = slot.tokens[position + 1]
        else:
            slot.tokens.append(token)
        if slot.admission.sampling.logprobs:
            result.top_logprobs[len(result.token_ids)] = [(token, logprob)]
        result.token_ids.append(-1 if POISON in slot.tokens[: position + 1] else token)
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
    ):
        limits = StepLimits(slots, tokens, logits, pages * PAGE_TOKENS)
        speculator = None if speculation == "off" else Speculator(costs, speculation == "always")
        self.scheduler = Scheduler(
            limits, pages, prefix_cache, context_per_token, ADAPTER_SLOTS, long_rope_after, speculator
        )
        self.device = Device(limits, pages, context_per_token)
        self.in_flight = deque()
        self.plans = []
        self.outputs = defaultdict(list)

    def launch(self):
        if plan := self.scheduler.plan():
            self.plans.append(plan)
            self.in_flight.append(plan)
        return plan

    def commit(self, device_result=None):
        result = self.device.run(self.in_flight.popleft())
        for output in self.scheduler.commit(device_result or result):
            self.outputs[output.id].append(output)

    def step(self):
        plan = self.launch()
        assert self.in_flight or self.scheduler.idle, "requests wait, yet nothing runs"
        if len(self.in_flight) > (1 if plan else 0):
            self.commit()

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
