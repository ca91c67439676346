"""Launches step plans and collects their results. Two steps may be in flight, so the GPU never waits for the host."""

from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, Admission, PageGrant, Row, StepPlan, StepResult
from oarlock.core.requests import Sampling
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.state import RESULT, DeviceState, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.layout import Arranger, Layout
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads

STEPS_IN_FLIGHT = 2


class _Download:
    """Where one step's results land on the host."""

    def __init__(self, state: DeviceState, buffers: Buffers) -> None:
        self.words = buffers.host_tensor(torch.int32, *state.results.shape)
        self.records = self.words.numpy().view(RESULT)[:, 0]
        self.done = buffers.event()


class Runner:
    def __init__(self, decoder: Decoder, pages: int, token_limit: int) -> None:
        buffers, self._backend = decoder.context.buffers, decoder.context.backend
        self._state = self._backend.state
        self._pages = pages
        self.pool = [layer.attention.allocate_pages(pages) for layer in decoder.layers]
        self._step = partial(decoder.step, pool=self.pool, token_limit=token_limit)
        self._uploads = Uploads(self._state.words, buffers)
        self._slots = Slots(self._state, self._uploads, token_limit)
        self._arranger = Arranger(self._state, self._uploads, self._slots)
        self._graphs: dict[StepShape, Callable[[], None]] = {}
        self._downloads = deque(_Download(self._state, buffers) for _ in range(STEPS_IN_FLIGHT))
        self._in_flight: deque[tuple[Layout, dict[int, int], _Download]] = deque()
        self._rows: list[Row] = []
        self._layout = Layout(StepShape(0, 0), [], [])

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def warm_up(self, on_progress: Callable[[int, int], None]) -> None:
        """Compiles, runs the largest step so that any shortage of memory shows now, and captures the graphs."""
        shapes = self._arranger.graph_shapes
        largest = self._largest_plan()

        def every_launch() -> None:
            for shape in shapes:
                self._step(shape)
            self.launch(largest)
            self.collect()

        self._backend.compile_for(every_launch)
        for done, shape in enumerate(shapes, start=1):
            self._graphs[shape] = self._backend.capture(partial(self._step, shape))
            on_progress(done, len(shapes))

    def _largest_plan(self) -> StepPlan:
        limits = self._state.limits
        tokens = min(limits.tokens, limits.max_context, self._pages * PAGE_TOKENS)
        pages = list(reversed(range(ceil_div(tokens, PAGE_TOKENS))))
        admission = Admission(0, [0] * tokens, tokens, Sampling())
        return StepPlan([admission], [PageGrant(0, 0, pages)], [Row(0, 0, tokens, 1)])

    def launch(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._slots.admit(admission)
        if plan.grants:
            self._slots.grant(plan.grants)
        # In steady decoding the rows repeat, and the device already has them.
        if plan.rows != self._rows or self._layout.shape.dense:
            self._rows, self._layout = plan.rows, self._arranger.arrange(plan.rows)
        self._uploads.flush()

        shape = self._layout.shape
        graph = None if shape.dense else self._graphs.get(shape)
        graph() if graph else self._step(shape)

        download = self._downloads[0]
        self._downloads.rotate()
        download.words[: shape.logits].copy_(self._state.results[: shape.logits], non_blocking=True)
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
