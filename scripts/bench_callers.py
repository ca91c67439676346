"""What oversized and unauthorized calls cost the driver, and a neighbour's stream, under a cap on memory and time.

Run it from the checkout's root: .venv/bin/python -m scripts.bench_callers
"""

import asyncio
import multiprocessing
import resource
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import psutil
import uvloop

from oarlock import Client
from oarlock.launch.server import tune_collector
from scripts.bench_driver import CONTEXT, run_replica
from tests.serving.stand_in import driver_before
from tests.serving.toy import toy_model
from tests.support.wire import HEALTH, OURS, UNKNOWN, VLLM, field, repeated

MIB = 1 << 20
CAP_BYTES, CAP_SECONDS = 2048 * MIB, 60
CALLS, AT_ONCE = 16, 8
STEP_SECONDS = 0.005

Case = tuple[str, Callable[[], str]]  # Its name, and one call, which returns its status.


def cases(address: str, metrics_url: str) -> Iterator[Case]:
    channel = grpc.insecure_channel(address)

    def call(path: str, body: bytes, key: str | None = "caller", **options: object) -> str:
        metadata = key and [("authorization", f"Bearer {key}")]
        try:
            list(channel.unary_stream(path)(body, timeout=CAP_SECONDS, metadata=metadata, **options))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def post_to_metrics(body: bytes) -> str:
        url = urlsplit(metrics_url)
        with socket.create_connection((url.hostname, url.port), CAP_SECONDS) as wire, suppress(OSError):
            wire.sendall(b"POST /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body))
            wire.sendall(body)
            return wire.recv(12).decode()[9:]
        return "closed"

    messages, padding = repeated(OURS, "messages", 31 * MIB // 2), field(UNKNOWN, bytes(31 * MIB))
    yield "No key: 31 MiB of empty `messages`", partial(call, OURS, messages, None)
    yield "No key: 31 MiB to vLLM's service", partial(call, VLLM, padding, None)
    yield "No key: 31 MiB to the health check", partial(call, HEALTH, padding, None)
    yield "No key: 320 MiB to the health check", partial(call, HEALTH, bytes(320 * MIB), None)
    yield "No key: 31 MiB to the metrics port", partial(post_to_metrics, padding)
    yield "31 MiB of empty `messages`", partial(call, OURS, messages)
    yield "7 million `logit_bias` entries", partial(call, OURS, repeated(OURS, "logit_bias", 7 * MIB, b"\x08\x01"))
    choices = repeated(VLLM, "sampling_params.choice.choices", 15 * MIB)
    yield "15 million of vLLM's `choice`", partial(call, VLLM, choices)
    yield "31 million `token_ids`", partial(call, OURS, repeated(OURS, "token_ids", 1, b"\1" * 31 * MIB))
    yield "A prompt of 30 MiB", partial(call, OURS, repeated(OURS, "prompt", 1, b"a" * 30 * MIB))
    yield "A message of 320 MiB", partial(call, OURS, bytes(320 * MIB))
    yield "The same in gzip", partial(call, OURS, bytes(320 * MIB), compression=grpc.Compression.Gzip)


def run_neighbour(address: str, longest: Synchronized) -> None:
    with Client(address, api_key="neighbour") as client, suppress(grpc.RpcError):
        latest = time.monotonic()
        for _ in client.stream("Hello", max_tokens=50_000):
            now = time.monotonic()
            longest.value, latest = max(longest.value, now - latest), now


def run_caller(address: str, metrics_url: str, longest: Synchronized) -> None:
    driver = psutil.Process().parent()
    resource.prlimit(driver.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    while not longest.value:
        time.sleep(0.1)
    print("| Calls | Status | Driver's CPU a call (ms) | Neighbour's longest wait (ms) | Peak (MiB) | Kept (MiB) |")
    print("|---|---|---|---|---|---|")
    first = driver.memory_info().rss
    for name, call in cases(address, metrics_url):
        Path(f"/proc/{driver.pid}/clear_refs").write_text("5")  # Resets the peak.
        longest.value, cpu = 0, sum(driver.cpu_times()[:2])
        count = 2 if "320" in name or "gzip" in name else CALLS
        with ThreadPoolExecutor(AT_ONCE) as threads:
            statuses = Counter(each.result() for each in [threads.submit(call) for _ in range(count)])
        time.sleep(2)
        cpu = (sum(driver.cpu_times()[:2]) - cpu) / count
        peak = int(Path(f"/proc/{driver.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
        figures = 1000 * cpu, 1000 * longest.value, (peak - first) / MIB, (driver.memory_info().rss - first) / MIB
        print(f"| {name} | {', '.join(statuses)} | {' | '.join(f'{each:.0f}' for each in figures)} |", flush=True)


async def measure(folder: Path) -> None:
    spawn = multiprocessing.get_context("spawn")
    longest = spawn.Value("d", 0)

    async def start(addresses: tuple) -> None:
        spawn.Process(target=run_replica, args=(addresses, STEP_SECONDS), daemon=True).start()

    model = toy_model(folder, context=CONTEXT, api_key=("caller", "neighbour"), metrics_port=0)
    async with driver_before(model, start) as driver:
        tune_collector()
        spawn.Process(target=run_neighbour, args=(driver.address, longest), daemon=True).start()
        (caller := spawn.Process(target=run_caller, args=(driver.address, driver.metrics_url, longest))).start()
        await asyncio.to_thread(caller.join)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(measure(Path(scratch)))
