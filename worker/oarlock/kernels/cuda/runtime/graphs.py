"""Captures a step's launches as a CUDA graph."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from oarlock.kernels.cuda.runtime.launcher import Launcher


class CudaGraphs:
    def __init__(self, launcher: Launcher) -> None:
        self.compile_for = launcher.compile_for
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls meanwhile.
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
        self._graphs.append(graph)  # The pool would die with its last graph.
        return graph.replay

    @cached_property
    def _graph_pool(self) -> Any:
        """For the libraries' scratch. Graphs run one at a time, so they can share it."""
        return torch.cuda.graph_pool_handle()
