"""What the driver and a replica send each other.

Requests and outputs travel on rank 0's channel. Every rank also has a control channel, which its steps never wait for.
"""

from msgspec import Struct

from oarlock.core.requests import Output, Request

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEARTBEAT_SECONDS = 0.5


class Cancel(Struct, frozen=True, tag=True):
    """Drop a request. Outputs already on their way may still arrive; an unknown id is ignored."""

    id: int


class DropAdapter(Struct, frozen=True, tag=True):
    """It follows the adapter's last request, and rank 0 passes it on after that request's last plan."""

    id: int


class Progress(Struct, frozen=True, tag=True):
    stage: str
    done: int
    total: int


class Ready(Struct, frozen=True, tag=True):
    max_context: int  # No more than kv_tokens.
    kv_tokens: int  # The longest context that one request could have in the pool.
    device_name: str
    weight_bytes: int  # This and the next are rank 0's.
    bytes_before_kv: int  # What its tensors took when the KV pool was sized: weights and buffers.
    step_bytes: int  # Weight bytes that one decode step reads, over all ranks.
    pages: int = 0  # Of the pool.
    stream_pages: int = 0  # See PoolLayout.


class Outputs(Struct, frozen=True, tag=True):
    """Sent after each step that has outputs or starts a request, and on going idle."""

    outputs: list[Output]
    used_pages: int  # Held by requests: neither free nor evictable.
    draft_tokens: int = 0  # Since the replica started, as is the next.
    accepted_tokens: int = 0
    running: int = 0  # Requests that hold a slot.
    preemptions: int = 0  # Since the replica started.
    started: list[int] = []  # The ids of requests that have got their first slot since the previous message.
    distinct_experts: float | None = None  # On going idle: see Runner.take_distinct_experts.


class AdapterPiece(Struct, frozen=True, tag=True):
    """The next bytes of an ADAPTER_WEIGHTS file. One large message would stall the streams at both ends."""

    data: bytes


class ReadAdapter(Struct, frozen=True, tag=True):
    """Read the pieces since the previous adapter, and keep the result until it is dropped."""

    id: int
    config: str  # The text of ADAPTER_CONFIG.


class AdapterRead(Struct, frozen=True, tag=True):
    error: str | None


class RankStatus(Struct, frozen=True):
    rank: int
    host: str
    pid: int
    device: str
    used_bytes: int = 0  # Of the device's memory, as is the next. Zero until the rank has loaded.
    total_bytes: int = 0


class Heartbeat(Struct, frozen=True, tag=True):
    """Sent every HEARTBEAT_SECONDS."""

    status: RankStatus
    progress: int  # It stands still only while the rank is idle or stuck, in loading too.


ToReplica = Request | Cancel | DropAdapter
ToDriver = Progress | Ready | Outputs
ToControl = AdapterPiece | ReadAdapter
FromControl = Heartbeat | AdapterRead
