"""What an operator chooses, and what the launcher tells each rank."""

from typing import Literal

from msgspec import Struct

Device = Literal["cuda", "cpu"]
RandomFormat = Literal["bf16", "int4"]


class Settings(Struct, frozen=True, kw_only=True):
    model: str  # A folder or a hub name.
    gpus: int = 1
    device: Device | None = None  # None takes a GPU where the machine has one.
    host: str = "127.0.0.1"
    port: int = 50051
    max_context: int | None = None
    max_streams: int = 256
    gpu_memory_fraction: float = 0.9
    served_model_name: str | None = None
    revision: str | None = None
    chat_template: str | None = None  # A file.
    prefix_cache: bool = True
    kv_tokens: int | None = None  # The KV pool's size, instead of what memory allows.
    step_tokens: int = 2048  # A step's budget; longer prompts are computed in chunks.
    share_gpu: bool = False  # Every rank on one GPU, to test tensor parallelism.
    random_weights: RandomFormat | None = None  # Reads only config.json, for benchmarks.


class RankConfig(Struct, frozen=True, kw_only=True):
    settings: Settings
    folder: str
    rank: int
    device: str  # "cpu" or "cuda:N"
    token_limit: int  # Ids from here up have a row in the head but none in the tokenizer, and are never output.
    driver_address: tuple[str, int]
    secret: bytes  # Authenticates every channel of this replica.
    store_path: str  # A file, not yet there, through which the ranks find each other.
    kernel_cache: str
