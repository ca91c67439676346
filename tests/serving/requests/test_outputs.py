"""What a client gets for the tokens that a replica emits."""

import itertools

import pytest

from tests.serving.expect import eventually, status
from tests.serving.stand_in import NON_FINITE, emits, endless, logprob
from tests.serving.toy import EOS, TURN, byte_ids, ids

END = ids("aE", "N", "Db")


def both(client, prompt="a", **options):
    """The unary result, once the stream has been seen to add up to it."""
    result, chunks = client.generate(prompt, **options), list(client.stream(prompt, **options))
    assert "".join(chunk.text for chunk in chunks) == result.text
    for field in ("token_ids", "logprobs", "top_logprobs"):
        assert [entry for chunk in chunks for entry in getattr(chunk, field)] == getattr(result, field)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [result.finish_reason]
    assert {(c.prompt_tokens, c.cached_tokens) for c in chunks} == {(result.prompt_tokens, result.cached_tokens)}
    return result


@pytest.mark.parametrize("burst", [1, 5])
def test_a_stop_string_is_never_sent_in_part(drive, burst):
    with drive(emits(END), burst=burst) as (client, replica):
        result = both(client, stop="END", logprobs=1)
        assert (result.text, result.token_ids, result.finish_reason) == ("a", END, "stop")
        assert len(result.logprobs) == len(result.top_logprobs) == 3
        eventually(lambda: len(replica.cancelled) == 2)
        cut = both(client, stop=["END"], max_tokens=2)
        assert (cut.text, cut.finish_reason) == ("aEN", "length")
        assert both(client, stop=["END"], max_tokens=3).finish_reason == "stop"


def test_stop_strings_default_to_the_models(drive):
    with drive(emits(END), files={"generation_config.json": {"stop_strings": "ND"}}) as (client, _):
        assert both(client).text == "aE"
        assert both(client, stop="b").text == "aEND"


def test_a_split_emoji_and_word_spaces_survive(drive):
    with drive(emits(byte_ids("🚣".encode()) + ids("▁Hello", "▁world"))) as (client, _):
        assert both(client, max_tokens=6).text == "🚣 Hello world"
        assert both(client, max_tokens=3).text == ""


def test_the_first_word_keeps_its_space_after_a_prompt(drive):
    with drive(emits(ids("▁world"))) as (client, _):
        assert [both(client, prompt, max_tokens=1).text for prompt in ("Hello", "🚣", "")] == [" world"] * 2 + ["world"]


def test_a_stop_token_is_counted_and_not_shown(drive):
    tokens = [*ids("b"), TURN, *ids("c"), EOS, *ids("d")]
    with drive(emits(tokens), files={"generation_config.json": {"eos_token_id": [EOS, *ids("c")]}}) as (client, _):
        result = both(client)
        assert (result.text, result.token_ids, result.finish_reason) == ("b", tokens[:3], "stop")
        assert both(client, ignore_eos=True, max_tokens=5).text == "bcd"


def test_logprobs_and_cached_tokens_are_passed_on(drive):
    with drive(emits([8, 12])) as (client, _):
        result = both(client, None, token_ids=[5] * 20, max_tokens=2, logprobs=2)
        assert result.logprobs == [logprob(8), logprob(12)]
        assert result.top_logprobs == [{0: logprob(0), 1: logprob(1)}] * 2
        assert result.cached_tokens == 16
        assert both(client, max_tokens=2).logprobs == both(client, max_tokens=2, logprobs=0).top_logprobs == []


def test_scoring_rates_each_token_after_the_first(drive):
    with drive() as (client, _):
        score = client.score(token_ids=[5, EOS, 9], logprobs=1)
        assert (score.logprobs, score.top_logprobs) == ([logprob(EOS), logprob(9)], [{0: 0.0}] * 2)
        assert client.score(token_ids=[5]).logprobs == []
        assert client.score(messages=[{"role": "user", "content": "a"}]).token_ids[-1] == EOS


def test_choices_end_apart_and_wait_for_the_first_ones_prompt(drive):
    events = []

    def script(request):
        events.append("admitted")
        yield from [None] * 5
        events.append("first token")
        yield from ids("b") * (3 - request.id % 3) + [EOS]

    with drive(script) as (client, _):
        result = client.generate("a", n=3)
        assert events[:3] == ["admitted", "first token", "admitted"]
        assert [(choice.index, choice.text) for choice in result.choices] == [(0, "bbb"), (1, "bb"), (2, "b")]
        assert result.text == "bbb"
        texts = ["", "", ""]
        for chunk in client.stream("a", n=3):
            texts[chunk.index] += chunk.text + (chunk.finish_reason or "")
        assert texts == ["bbbstop", "bbstop", "bstop"]


def test_non_finite_logits_end_that_call_alone(drive):
    def script(request):
        return itertools.chain(ids("b"), [NON_FINITE]) if request.sampling.seed == 13 else endless(request)

    with drive(script) as (client, replica):
        other = client.stream("a", max_tokens=300)
        text = next(other).text
        broken = client.stream("a", seed=13, n=2)
        assert next(broken).text == "b"
        with status("INTERNAL", "not finite"):
            list(broken)
        assert text + "".join(chunk.text for chunk in other) == "a" * 300
        eventually(lambda: not replica.open)
