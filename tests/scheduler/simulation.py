"""A device whose KV cache holds a hash of each position's context, driven by the engine's loop."""

import random
from collections import defaultdict
from itertools import accumulate

from msgspec.structs import replace

from oarlock.core.plan import (
    CONTINUE,
    NO_ADAPTER,
    NOT_DRAFTED,
    PAGE_TOKENS,
    REJECTED,
    Segment,
    StepLimits,
    StepResult,
)
from oarlock.core.speculation import DRAFT, LOOKUP, Costs
from oarlock.engine.loop import StepLoop
from oarlock.scheduler.cache.groups.full import FullGroup
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator

VOCABULARY = 50
ADAPTER_SLOTS = 2
POISON = 99  # A context that holds this token has no finite logits.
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
        self.overconfident = False  # The draft is sure of every token.
        self.drafted = []  # For each verify step, the draft's passes.
        self.adapters = {NO_ADAPTER: None}
        self.kv = [-1] * (pages * PAGE_TOKENS)

    def run(self, plan):
        self.check_limits(plan.segments)
        for load in plan.adapter_loads:
            assert 0 <= load.adapter_slot < ADAPTER_SLOTS
            self.adapters[load.adapter_slot] = load.adapter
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
            return self.run_verify(plan.segments, plan.verify)
        # As on a GPU, every segment writes its keys before any segment attends.
        segments = [(self.slots[segment.slot], segment) for segment in plan.segments]
        written = [cell for slot, segment in segments for cell in self.write(slot, segment)]
        assert len(written) == len(set(written))
        result = StepResult([], [], {})
        for slot, segment in segments:
            for position in range(slot.length - segment.logits, slot.length):
                self.sample(slot, position, result)
        return result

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
            assert slot.length + segment.count < self.limits.max_context
            for position, chance in enumerate([*chances, 0], start=slot.length):
                if accepted:
                    list(self.write(slot, Segment(segment.slot, CONTINUE, 1, 1)))
                    self.sample(slot, position, result)
                    accepted = result.token_ids[-1] >= 0 and self.luck.random() < chance
                else:
                    self.kv[slot.cell(position)] = -1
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
        assert cost <= self.limits.tokens * (1.25 if len(chunks) == len(segments) else 1.05) + 1e-6 or [
            segment.count for segment in chunks
        ] == [1]

    def write(self, slot, segment):
        start = slot.length if segment.start == CONTINUE else segment.start
        assert slot.length in (None, start)
        slot.length = start + segment.count
        assert slot.length <= len(slot.tokens) and slot.length < self.limits.max_context
        assert segment.logits == (segment.count if slot.admission.score else slot.length == len(slot.tokens))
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
        groups=(FullGroup,),
    ):
        limits = StepLimits(slots, tokens, logits, pages * PAGE_TOKENS)
        speculator = None if speculation == "off" else Speculator(costs, speculation == "always")
        cache = CacheManager(groups, pages, prefix_cache)
        self.scheduler = Scheduler(limits, cache, context_per_token, ADAPTER_SLOTS, long_rope_after, speculator)
        self.device = Device(limits, pages, context_per_token)
        self.plans = []
        self.outputs = defaultdict(list)
        self.loop = StepLoop(self.scheduler, self.plans.append, lambda: self.device.run(self.loop.in_flight[0]))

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
