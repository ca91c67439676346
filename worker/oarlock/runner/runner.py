"""Launches step plans and collects their results. Two steps may be in flight, so the GPU never waits for the host."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial

import torch
from msgspec.structs import replace

from oarlock.core.plan import MAX_VERIFY_SEGMENTS, REPEAT, STEPS_IN_FLIGHT, Segment, StepPlan, StepResult, VerifyStep
from oarlock.core.speculation import Costs
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.state import RESULT, DeviceState, Purpose, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.batch import VERIFY_SIZES, Batch, BatchBuilder, Work, logit_sizes, step_shapes
from oarlock.runner.proposers.base import Proposer
from oarlock.runner.proposers.choose import make_proposers
from oarlock.runner.resample import Mask, Resampler
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads
from oarlock.weights.formats.lora import Adapter


def step_work(decoder: Decoder, token_limit: int, verifies: bool = True) -> Work:
    """By a step's shape, or for the end of a prefill step by ("finish", a shape with its count of logits)."""
    limits, adapters = decoder.context.limits, decoder.context.settings.adapter_slots > 0
    shapes, ends = step_shapes(limits, adapters), [StepShape(logits) for logits in logit_sizes(limits)]
    if verifies:
        shapes += [StepShape(size, False, each, Purpose.VERIFY) for size in VERIFY_SIZES for each in {False, adapters}]
    if decoder.context.shard.ranks > 1:
        shapes += [shape._replace(whole_logits=True) for shape in shapes if not shape.prefill]
        ends += [shape._replace(whole_logits=True) for shape in ends]
    work: Work = {shape: partial(decoder.step, shape, token_limit) for shape in shapes}
    work.update((("finish", shape), partial(decoder.finish, shape, token_limit)) for shape in ends)
    return work


class _Download:
    """Where one step's results land on the host."""

    def __init__(self, state: DeviceState, buffers: Buffers) -> None:
        self.words = buffers.host_tensor(torch.int32, *state.results.shape)
        self.records = self.words.numpy().view(RESULT)[:, 0]
        self.done = buffers.event()


class Runner:
    def __init__(self, decoder: Decoder, pages: int, token_limit: int, draft: Decoder | None = None) -> None:
        context, buffers = decoder.context, decoder.context.buffers
        drafter = draft or decoder.draft_head
        decoder.kv_cache.allocate(pages, drafter.kv_cache if drafter else None)
        self._recurrent = context.limits.layout.state_pages > 0
        self.pages = pages
        self._decoder, self._has_experts = decoder, bool(decoder.experts)
        self._sharded = context.shard.ranks > 1
        self._state = context.backend.state
        self._uploads = Uploads(self._state.words, buffers)
        self._slots = Slots(self._state, self._uploads, token_limit)
        self._builder = BatchBuilder(self._state, self._uploads)
        self._proposers = {each.profile.name: each for each in make_proposers(decoder, draft, token_limit)}
        self._work = step_work(decoder, token_limit, bool(self._proposers))  # `warm_up` turns each into a graph.
        for proposer in self._proposers.values():
            self._work |= proposer.work
        self._resampler = Resampler(decoder, token_limit)
        self._work |= self._resampler.work
        self._downloads = deque(_Download(self._state, buffers) for _ in range(STEPS_IN_FLIGHT))
        self._in_flight: deque[tuple[Batch, dict[int, int], _Download]] = deque()
        self._arranged: tuple[list[Segment], VerifyStep | None] = [], None
        self._launches: list[Hashable] = []
        self._after: list[Hashable] = []  # The download of the step's results does not wait for these.
        self._batch = Batch(StepShape(0), 0, [], [])
        self._constrained_rows: dict[int, int] = {}  # Of the batch's logits, by slot.
        self._computed = context.buffers.event()
        self.awaits_masks = False  # The latest step needs `resample`, before the next launch and its own `collect`.

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def starved(self) -> bool:
        """The device has done all that it can of the step that awaits masks."""
        return bool(self._computed.query())

    def warm_up(self, on_progress: Callable[[int, int], None]) -> None:
        """Compiles the kernels and captures every graph, after which a step allocates nothing."""
        context = self._decoder.context

        def rehearse() -> None:
            with context.collectives.muted():
                for work in self._work.values():
                    work()

        context.backend.graphs.compile_for(rehearse)  # A draft shares the launcher.
        for done, (key, work) in enumerate(self._work.items(), start=1):
            self._work[key] = context.backend.graphs.capture(work)
            on_progress(done, len(self._work))

    def measure_costs(self) -> Costs | None:
        """Times steps that have no segments, for the choice of when to draft. Every rank must call it."""
        if not self._proposers:
            return None
        buffers = self._decoder.context.buffers
        self._decoder.context.collectives.exchange(0)  # Or the first time would include the wait for other ranks.

        def seconds(key: Hashable) -> float:
            done = buffers.event()
            for _ in range(2 if buffers.device.type == "cuda" else 1):  # A graph's first launch is slow.
                began = time.perf_counter()
                self._work[key]()
                done.record()
                done.synchronize()
                elapsed = time.perf_counter() - began
            return elapsed

        self._state.spread_padding.fill_(1)  # Or no expert would be read, and draft tokens would seem free.
        counts = [each.tokens for each in step_shapes(self._state.limits, False) if each.decoding]
        counts = [count for count in counts if count <= MAX_VERIFY_SEGMENTS]
        counts = sorted({1, min(8, counts[-1]), counts[-1]})
        decode = {count: seconds(StepShape(count, True)) for count in counts}
        profiles = tuple(
            replace(each.profile, seconds={count: seconds(key) for count in counts if (key := each.draft_pass(count))})
            for each in self._proposers.values()
        )
        verify = {size: seconds(StepShape(size, purpose=Purpose.VERIFY)) for size in VERIFY_SIZES}
        for words in (self._state.drafted, self._state.spread_padding, self._state.expert_reads):
            words.zero_()
        position = decode[1] * self._decoder.kv_cache.token_bytes / self._decoder.step_bytes
        return Costs(decode, verify, position, profiles)

    def take_distinct_experts(self) -> float | None:
        """How many a layer of this rank has read in the mean decode step since the last call. It waits for the GPU."""
        if not self._has_experts:
            return None
        reads, layers = self._state.expert_reads.view(torch.int64).tolist()
        self._state.expert_reads.zero_()
        return reads / layers if layers else None

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for projection in self._decoder.projections:
            projection.load_adapter(slot, adapter)

    def launch(self, plan: StepPlan) -> None:
        segments, verify = self._arranged
        if verify and not plan.verify:
            self._end_verifying(segments, self._proposers[verify.proposer])
        for admission in plan.admissions:
            self._slots.admit(admission)
        if plan.grants:
            self._slots.grant(plan.grants)
        if self._recurrent and (plan.admissions or plan.snapshots):
            self._slots.mark_states(plan)
        for copy in plan.copies:
            self._decoder.kv_cache.copy_pages(copy.sources, copy.targets)
        for rewind in plan.rewinds:
            self._slots.rewind(rewind)
        # In steady decoding the segments repeat, and the device already has them.
        if (plan.segments, plan.verify) != self._arranged or plan.admissions:
            self._arrange(plan)
        self._uploads.flush()
        for key in self._launches:
            self._work[key]()
        self._downloads.rotate()
        self._in_flight.append((self._batch, dict(self._slots.top_logprobs), self._downloads[0]))
        if not self._constrained_rows:
            self._end_step()
        elif self._decoder.context.shard.rank > 0:
            self.resample({})  # It takes whatever rank 0 draws.
        else:
            self._computed.record()
            self.awaits_masks = True

    def resample(self, masks: Mapping[int, Mask]) -> None:
        """Ends the latest step, once all before it are collected. `masks` are by slot; one left out draws nonsense."""
        if self.awaits_masks:
            self._resampler.upload({self._constrained_rows[slot]: mask for slot, mask in masks.items()})
        self._work[self._resampler.key(self._batch.logits)]()
        self._end_step()
        self.awaits_masks = False

    def _end_step(self) -> None:
        logits, download = self._batch.logits, self._downloads[0]
        download.words[:logits].copy_(self._state.results[:logits], non_blocking=True)
        download.done.record()
        for key in self._after:
            self._work[key]()

    def _end_verifying(self, segments: list[Segment], proposer: Proposer) -> None:
        """A draft model never ran its last draft token, which the latest step may have accepted."""
        if proposer.has_cache and (
            repeats := [Segment(each.slot, REPEAT, 1, 0) for each in segments if each.count > 1]
        ):
            shape = self._builder.build(repeats, False, None).shape
            self._uploads.flush()
            for key in proposer.before_step(shape):
                self._work[key]()

    def _arrange(self, plan: StepPlan) -> None:
        adapted = self._slots.adapted
        adapters = bool(adapted) and any(each.slot in adapted for each in plan.segments)
        self._arranged = plan.segments, plan.verify
        self._batch = batch = self._builder.build(plan.segments, adapters, plan.verify)
        constrained = self._slots.constrained
        results = zip(batch.result_slots, batch.result_rows, strict=True) if constrained else ()
        self._constrained_rows = {slot: row for slot, row in results if slot in constrained}
        if plan.verify:
            depth = max(each.count for each in plan.segments) - 1
            before = self._proposers[plan.verify.proposer].propose(len(plan.segments), depth, adapters)
        else:
            before = [key for proposer in self._proposers.values() for key in proposer.before_step(batch.shape)]
        self._after = [key for proposer in self._proposers.values() for key in proposer.after_step(batch.shape)]
        whole = self._sharded and not self._slots.need_logits.isdisjoint(batch.result_slots)
        if not batch.shape.prefill:
            self._launches = [*before, batch.shape._replace(whole_logits=True) if whole else batch.shape]
        else:
            finish = [("finish", StepShape(batch.logits, whole_logits=whole))] if batch.logits else []
            self._launches = [*before, batch.shape, *finish]

    def collect(self) -> StepResult:
        """Waits for the oldest step in flight."""
        batch, top_logprobs, download = self._in_flight.popleft()
        download.done.synchronize()
        if self._sharded and download.records["diverged"][0]:
            raise RuntimeError("the ranks drew different tokens, so one of their GPUs or links is faulty")
        records = download.records[batch.result_rows]
        listed = {
            entry: [(token, logprob) for logprob, token in records["top"][entry, :count].tolist()]
            for entry, slot in enumerate(batch.result_slots if top_logprobs else ())
            if (count := top_logprobs.get(slot))
        }
        return StepResult(records["id"].tolist(), records["logprob"].tolist(), listed)
