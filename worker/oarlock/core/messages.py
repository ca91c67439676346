"""What the driver and rank 0 of a replica send each other."""

from msgspec import Struct

from oarlock.core.requests import Output, Request


class Cancel(Struct, frozen=True, tag=True):
    """Drop a request. Outputs already on their way may still arrive; an unknown id is ignored."""

    id: int


class Progress(Struct, frozen=True, tag=True):
    stage: str
    done: int
    total: int


class Ready(Struct, frozen=True, tag=True):
    max_context: int  # No more than kv_tokens.
    kv_tokens: int
    device_name: str
    weight_bytes: int  # This and the next are rank 0's.
    bytes_before_kv: int  # Device memory in use when the KV pool was sized: weights, buffers and the CUDA context.
    step_bytes: int  # Weight bytes that one decode step reads, over all ranks.


class Outputs(Struct, frozen=True, tag=True):
    """Sent after each step that has outputs, and on going idle."""

    outputs: list[Output]
    used_pages: int  # Held by requests: neither free nor evictable.


ToReplica = Request | Cancel
ToDriver = Progress | Ready | Outputs
