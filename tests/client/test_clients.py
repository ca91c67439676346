import asyncio
import socket
import subprocess
import sys

import numpy as np
import pytest

from oarlock import AsyncClient, Client
from tests.serving.expect import eventually, status


def test_the_asyncio_client_gives_what_the_plain_one_does(drive, background):
    request = {"prompt": "Hello", "max_tokens": 5, "logprobs": 1}

    async def calls(address):
        async with AsyncClient(address) as client:
            with status("INVALID_ARGUMENT", "top_p"):
                await anext(client.stream("a", top_p=2))
            text = "".join([chunk.text async for chunk in client.stream(**request)])
            return text, await client.generate(**request), await client.score("Hello"), await client.model_info()

    with drive() as (client, _):
        expected = ("aaaaa", client.generate(**request), client.score("Hello"), client.model_info())
        assert background(calls(client.address)).result() == expected


def test_leaving_an_asyncio_call_cancels_it(drive, background):
    async def leave(address, replica):
        async with AsyncClient(address) as client:
            async for _ in client.stream("a"):
                break
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate("a"), 0.5)
            await asyncio.to_thread(eventually, lambda: len(replica.cancelled) == 2)

    with drive(context=10**6) as (client, replica):
        background(leave(client.address, replica)).result()
        assert not replica.open


def test_arrays_go_in_and_lists_come_out(drive):
    with drive() as (client, _):
        score = client.score(token_ids=np.array([4, 8]))
    assert (type(score.token_ids), score.token_ids) == (list, [4, 8])


def test_an_absent_server_and_a_misspelt_option_are_rpc_errors():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{reserved.getsockname()[1]}") as client:
            with status("UNAVAILABLE"):
                client.generate("a")
            with status("INVALID_ARGUMENT", "temprature"):
                client.generate("a", temprature=0)


def test_the_client_needs_only_grpc_and_protobuf():
    program = (
        "import sys; before = set(sys.modules); import oarlock; oarlock.Client().close();"
        "from importlib.metadata import packages_distributions as owners;"
        "names = {name.partition('.')[0] for name in set(sys.modules) - before};"
        "print(*(owner for name, found in owners().items() if name in names for owner in found))"
    )
    used = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    optional = {"grpcio-tools", "grpcio-health-checking", "grpcio-reflection"}  # gRPC imports these where they are.
    assert used - optional - {"oarlock", "typing_extensions"} == {"grpcio", "protobuf"}
