"""A loop inside a CUDA graph, which the device ends by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from cuda.bindings import driver

from oarlock.kernels.cuda.runtime.driver import call


@contextmanager
def captured_loop(idle_stream: torch.cuda.Stream) -> Iterator[int]:
    """Adds a WHILE node to the graph that is being captured. The block's launches become its body.

    The body runs once, and again until one of its kernels clears the condition whose handle this yields. It may not
    allocate or use NCCL.
    """
    stream, context = torch.cuda.current_stream().cuda_stream, call(driver.cuCtxGetCurrent)
    _, _, _, graph, earlier_nodes, _, count = driver.cuStreamGetCaptureInfo(stream)
    condition = call(driver.cuGraphConditionalHandleCreate, graph, context, 1, driver.CU_GRAPH_COND_ASSIGN_DEFAULT)
    loop = driver.CUgraphNodeParams()
    loop.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    loop.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    loop.conditional.handle, loop.conditional.size, loop.conditional.ctx = condition, 1, context
    node = call(driver.cuGraphAddNode, graph, earlier_nodes or None, None, count, loop)
    replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    call(driver.cuStreamUpdateCaptureDependencies, stream, [node], None, 1, replace)

    body, mode = loop.conditional.phGraph_out[0], driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    call(driver.cuStreamBeginCaptureToGraph, idle_stream.cuda_stream, body, None, None, 0, mode)
    try:
        with torch.cuda.stream(idle_stream):
            yield int(condition)
    finally:
        call(driver.cuStreamEndCapture, idle_stream.cuda_stream)
