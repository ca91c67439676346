"""A list of prompts."""

import itertools

import pytest

from oarlock import AsyncClient, Client
from oarlock.client import InvalidRequest
from tests.serving.expect import eventually, status


def repeats_the_last(request):
    return itertools.repeat(request.token_ids[-1])


@pytest.fixture(params=["blocking", "asyncio"])
def generate(request, background):
    async def later(address, prompts, **options):
        async with AsyncClient(address, api_key="key") as client:
            return await client.generate(prompts, **options)

    def generate(address, prompts, **options):
        if request.param == "asyncio":
            return background(later(address, prompts, **options)).result(60)
        with Client(address, api_key="key") as client:
            return client.generate(prompts, **options)

    return generate


def test_results_keep_the_order_of_more_prompts_than_the_queue_holds(drive, generate):
    with drive(repeats_the_last, settings={"api_key": ("key",), "max_streams": 4, "max_queue": 4}) as (client, _):
        results = generate(client.address, [[token] for token in range(10, 110)], max_tokens=2, n=2)
        assert [each.choices[1].token_ids for each in results] == [[token] * 2 for token in range(10, 110)]
        mixed = generate(client.address, ["b", [{"role": "user", "content": "a"}]], max_tokens=1)
        assert [each.text for each in mixed] == ["b", ":"]
        assert generate(client.address, []) == []
        with status("RESOURCE_EXHAUSTED", "queue is full"):
            generate(client.address, ["a", "b"], n=9)


def test_a_bad_prompt_is_named_and_ends_the_others(drive, generate):
    with drive(context=10**6, settings={"api_key": ("key",)}) as (client, replica):
        with pytest.raises(Exception, match=r"(?s)99999.*index 1"):
            generate(client.address, [[5], [99999]])
        eventually(lambda: not replica.open)
        with pytest.raises(InvalidRequest, match=r"prompt\[0\]"):
            generate(client.address, [5, 6])
