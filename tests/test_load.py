"""The heaviest calls that a server admits."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock import AsyncClient, Client
from oarlock.core.messages import HEARTBEAT_SECONDS
from tests.cli.process import serving
from tests.serving.expect import health, status
from tests.serving.toy import VOCAB_SIZE, write_toy
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama

ADAPTER_STAGING_BYTES = 32 << 20  # An adapter passes through torch's allocator on its way to a slot.


def test_the_fullest_steps_fit_the_memory_that_start_up_set_aside(serve_on, device, tmp_path):
    write_adapter(tmp_path / "a", write_tiny_llama(tmp_path), r=64)
    adapters = dict.fromkeys("abcd", tmp_path / "a")

    def generate(first):
        options = {"adapter": "abcd"[first % 4], "logprobs": 20, "top_p": 0.9, "repetition_penalty": 1.1}
        return client.generate(token_ids=[first] * 500, ignore_eos=True, **options)

    def used_bytes():
        time.sleep(2 * HEARTBEAT_SECONDS)
        return client.status().replicas[0].ranks[0].used_bytes

    lora = tuple(f"{name}={path}" for name, path in adapters.items())
    with serve_on(tmp_path, lora=lora) as client, ThreadPoolExecutor(17) as threads:
        before = used_bytes()
        scored = threads.submit(client.score, token_ids=[7] * 512, logprobs=20, adapter="a")
        assert [len(result.top_logprobs) for result in threads.map(generate, range(16))] == [12] * 16
        assert len(scored.result().top_logprobs) == 511
        assert client.status().replicas[0].restarts == 0
        growth = used_bytes() - before
    # On a CPU, the pool's pages become resident only as they are written.
    assert growth != 0 if device == "cpu" else growth < ADAPTER_STAGING_BYTES


@pytest.mark.full
def test_health_and_streams_go_on_under_a_huge_prompt_and_a_thousand_calls(tmp_path, background):
    write_tiny_llama(tmp_path, vocab_size=VOCAB_SIZE, max_position_embeddings=32768)

    async def flood(address):
        async with AsyncClient(address) as client:
            huge = asyncio.create_task(client.generate("Hello world " * 420_000))
            results = await asyncio.gather(*(client.generate("Hello", max_tokens=1) for _ in range(1000)))
            with status("INVALID_ARGUMENT", "context"):
                await huge
        return results

    with serving(write_toy(tmp_path, {"config.json": None})) as (_, address, _), Client(address) as client:
        stream = client.stream("a", ignore_eos=True)
        next(stream)
        results = background(flood(address))
        while not results.done():
            assert health(address, timeout=1) == "SERVING"
            assert next(stream).finish_reason is None
        assert [len(result.token_ids) for result in results.result()] == [1] * 1000
