"""What an operator chooses, and what the launcher tells each rank."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

LOOPBACK = "127.0.0.1"

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
File = Annotated[str, Meta(min_length=1)]
Device = Literal["cuda", "cpu"]
RandomFormat = Literal[
    "bf16", "int4", "int4-zeros", "int4-act-order", "int8", "nf4", "affine4", "affine8",
    "fp8", "fp8-block", "fp8-e5m2", "mxfp4", "mxfp8", "nvfp4",
]  # fmt: skip
NamedPath = Annotated[str, Meta(pattern="^[^=]+=.")]
Origin = Annotated[str, Meta(pattern=r"^(\*|[A-Za-z][A-Za-z0-9+.-]*://[!-.0-~]+/?)$")]
DecodeCopy = Literal["fp8", "fp8+int4", "int4"]
Speculation = Literal["auto", "lookup", "always", "off"]


class Settings(Struct, frozen=True, kw_only=True):
    """Each field is a flag and an environment variable, with these bounds and this help."""

    model: Annotated[str, Meta(description="a checkpoint's folder, or its name on the Hugging Face hub")]
    gpus: Annotated[Count, Meta(description="the tensor-parallel size; CPU ranks with --device cpu")] = 1
    replicas: Annotated[Count, Meta(description="how many groups of --gpus ranks serve behind this driver")] = 1
    device: Annotated[Device | None, Meta(description="by default cuda, where the machine has a GPU")] = None
    host: Annotated[str, Meta(min_length=1, description="the address to listen on")] = LOOPBACK
    port: Annotated[Port, Meta(description="for gRPC; 0 picks a free port")] = 50051
    openai_port: Annotated[Port | None, Meta(description="serve OpenAI's and Anthropic's HTTP APIs here")] = None
    cors_origin: Annotated[
        tuple[Origin, ...], Meta(description="a web origin that may call them, or *; repeatable")
    ] = ()
    tool_call_parser: Annotated[str | None, Meta(description="the syntax of tool calls; by default the model's")] = None
    reasoning_parser: Annotated[str | None, Meta(description="the syntax of reasoning; by default the model's")] = None
    default_chat_template_kwargs: Annotated[
        str | None, Meta(description="a JSON object of variables for the chat template")
    ] = None
    metrics_port: Annotated[Port | None, Meta(description="serve Prometheus metrics here, at /metrics")] = None
    api_key: Annotated[tuple[str, ...], Meta(description="a key that callers must send; repeatable")] = ()
    api_key_file: Annotated[File | None, Meta(description="a file with one API key a line")] = None
    metrics_key: Annotated[tuple[str, ...], Meta(description="a key that can only read metrics; repeatable")] = ()
    metrics_key_file: Annotated[File | None, Meta(description="a file with one such key a line")] = None
    tls_cert: Annotated[File | None, Meta(description="the server's certificate chain, in PEM")] = None
    tls_key: Annotated[File | None, Meta(description="the private key of --tls-cert")] = None
    tls_client_ca: Annotated[File | None, Meta(description="require client certificates from this authority")] = None
    insecure: Annotated[bool, Meta(description="let anyone call, on an address that is not loopback")] = False
    log_format: Annotated[Literal["text", "json"], Meta(description="of the log on stderr")] = "text"
    log_requests: Annotated[bool, Meta(description="log each call's id, status, sizes and times")] = False
    max_context: Annotated[Count | None, Meta(description="prompt and output tokens; by default the model's")] = None
    max_streams: Annotated[Count, Meta(description="how many requests run at once; the rest queue")] = 256
    max_queue: Annotated[int, Meta(ge=0, le=8192, description="how many requests may wait; more are refused")] = 4096
    gpu_memory_fraction: Annotated[float, Meta(gt=0, le=1, description="the share of each GPU's memory to use")] = 0.9
    served_model_name: Annotated[str | None, Meta(description="the name in model info; by default MODEL")] = None
    revision: Annotated[str | None, Meta(description="a branch, tag or commit of a hub model")] = None
    chat_template: Annotated[str | None, Meta(description="a Jinja file to use instead of the model's")] = None
    prefix_cache: Annotated[bool, Meta(description="reuse the KV pages of prompts that start alike")] = True
    kv_tokens: Annotated[Count | None, Meta(description="the KV pool's size, instead of what memory allows")] = None
    step_tokens: Annotated[Count, Meta(description="a step's budget; longer prompts are computed in chunks")] = 2048
    decode_weights: Annotated[DecodeCopy | None, Meta(description="decode from a smaller, lossy copy")] = None
    fp8_kv: Annotated[bool, Meta(description="keep keys and values in FP8, which is lossy")] = False
    speculation: Annotated[Speculation, Meta(description="guess tokens ahead; the output is the same")] = "auto"
    draft: Annotated[str | None, Meta(description="an EAGLE-3 or DFlash head, or a smaller model, to guess with")] = (
        None
    )
    lora: Annotated[tuple[NamedPath, ...], Meta(description="NAME=PATH of a PEFT LoRA adapter; repeatable")] = ()
    lora_folder: Annotated[str | None, Meta(description="clients may load and unload adapters from here")] = None
    max_adapters: Annotated[Count, Meta(description="how many LoRA adapters the GPU holds at once")] = 4
    max_lora_rank: Annotated[Count, Meta(description="the highest rank that an adapter may have")] = 64
    all_reduce: Annotated[Literal["nccl", "peer"], Meta(description="peer: our own, for small steps on one host")] = (
        "nccl"
    )
    ray_address: Annotated[str | None, Meta(description="HOST:PORT of a running Ray cluster's head, or auto")] = None
    interface: Annotated[str | None, Meta(description="for NCCL between hosts; by default Ray's")] = None
    hang_seconds: Annotated[float, Meta(ge=2, le=86400, description="a rank still for so long is replaced")] = 8.0
    drain_seconds: Annotated[float, Meta(ge=0, le=86400, description="for open calls to end after SIGTERM")] = 20.0
    share_gpu: Annotated[bool, Meta(description="put every rank on one GPU, to test tensor parallelism")] = False
    random_weights: Annotated[RandomFormat | None, Meta(description="read no weights, for benchmarks")] = None

    @property
    def startup_adapters(self) -> dict[str, Path]:
        return {name: Path(path).expanduser() for name, _, path in (entry.partition("=") for entry in self.lora)}

    @property
    def adapter_slots(self) -> int:
        """Zero where no adapter can ever be loaded, so that no memory is spent on them."""
        return self.max_adapters if self.lora or self.lora_folder else 0

    @property
    def most_requests(self) -> int:
        """Running and waiting, on the whole server. One replica may be given all of them."""
        return self.replicas * self.max_streams + self.max_queue


class StoreSocket(Struct, frozen=True):
    """Where rank 0 listens for the others to find each other, on a cluster whose hosts share no private folder."""

    port: int
    descriptor: int  # In rank 0's process.


class RankConfig(Struct, frozen=True, kw_only=True):
    settings: Settings
    folder: str
    rank: int
    device: str  # "cpu" or "cuda:N"
    token_limit: int  # Ids from here up have a row in the head but none in the tokenizer, and are never output.
    eos_ids: tuple[int, ...] = ()  # One of them ends a constrained output.
    vocabulary: bytes = b""  # The driver's tokenizer in JSON, for rank 0's mask worker.
    driver_address: tuple[str, int]
    control_address: tuple[str, int]
    secret: bytes  # Authenticates every channel of this replica.
    store_path: str  # A file, not yet there, through which the ranks find each other.
    store_socket: StoreSocket | None = None  # In place of store_path.
    leader_host: str = LOOPBACK  # Rank 0's address, where the replica spans hosts.
    kernel_cache: str
    threads: int | None = None  # By default a share of the host's cores.
