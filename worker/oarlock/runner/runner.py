"""Launches step plans and collects their results. Two steps may be in flight, so the GPU never waits for the host."""

from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from oarlock.core.plan import Row, StepPlan, StepResult
from oarlock.formats.low_rank import Adapter
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.state import RESULT, DeviceState, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.layout import Arranger, Layout, logit_sizes, step_shapes
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads

STEPS_IN_FLIGHT = 2


def step_work(decoder: Decoder, token_limit: int) -> dict[StepShape | int, Callable[[], None]]:
    """All that a rank ever launches: by a step's shape, or by the count of logits that finish a tiled step."""
    limits, adapters = decoder.context.limits, decoder.context.settings.adapter_slots > 0
    return {
        **{shape: partial(decoder.step, shape, token_limit) for shape in step_shapes(limits, adapters)},
        **{logits: partial(decoder.finish, logits, token_limit) for logits in logit_sizes(limits)},
    }


class _Download:
    """Where one step's results land on the host."""

    def __init__(self, state: DeviceState, buffers: Buffers) -> None:
        self.words = buffers.host_tensor(torch.int32, *state.results.shape)
        self.records = self.words.numpy().view(RESULT)[:, 0]
        self.done = buffers.event()


class Runner:
    def __init__(self, decoder: Decoder, pages: int, token_limit: int) -> None:
        context, buffers = decoder.context, decoder.context.buffers
        decoder.pool.allocate(pages)
        self._decoder = decoder
        self._state = context.backend.state
        self._uploads = Uploads(self._state.words, buffers)
        self._slots = Slots(self._state, self._uploads, token_limit)
        self._arranger = Arranger(self._state, self._uploads)
        self._work = step_work(decoder, token_limit)  # `warm_up` turns each into a graph.
        self._downloads = deque(_Download(self._state, buffers) for _ in range(STEPS_IN_FLIGHT))
        self._in_flight: deque[tuple[Layout, dict[int, int], _Download]] = deque()
        self._rows: list[Row] = []
        self._layout = Layout(StepShape(0), 0, [], [])

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def warm_up(self, on_progress: Callable[[int, int], None]) -> None:
        """Compiles the kernels and captures every graph, after which a step allocates nothing."""
        context = self._decoder.context

        def rehearse() -> None:
            with context.collectives.muted():
                for work in self._work.values():
                    work()

        context.backend.compile_for(rehearse)
        for done, (key, work) in enumerate(self._work.items(), start=1):
            self._work[key] = context.backend.capture(work)
            on_progress(done, len(self._work))

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for projection in self._decoder.projections:
            projection.load_adapter(slot, adapter)

    def launch(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._slots.admit(admission)
        if plan.grants:
            self._slots.grant(plan.grants)
        # In steady decoding the rows repeat, and the device already has them.
        if plan.rows != self._rows or plan.admissions:
            adapted = self._slots.adapted
            adapters = bool(adapted) and any(row.slot in adapted for row in plan.rows)
            self._rows, self._layout = plan.rows, self._arranger.arrange(plan.rows, adapters)
        self._uploads.flush()

        shape, logits = self._layout.shape, self._layout.logits
        self._work[shape]()
        if shape.tiled and logits:
            self._work[logits]()

        download = self._downloads[0]
        self._downloads.rotate()
        download.words[:logits].copy_(self._state.results[:logits], non_blocking=True)
        download.done.record()
        self._in_flight.append((self._layout, dict(self._slots.top_logprobs), download))

    def collect(self) -> StepResult:
        """Waits for the oldest step in flight."""
        layout, top_logprobs, download = self._in_flight.popleft()
        download.done.synchronize()
        records = download.records[layout.result_rows]
        listed = {
            entry: [(token, logprob) for logprob, token in records["top"][entry, :count].tolist()]
            for entry, slot in enumerate(layout.result_slots if top_logprobs else ())
            if (count := top_logprobs.get(slot))
        }
        return StepResult(records["id"].tolist(), records["logprob"].tolist(), listed)
