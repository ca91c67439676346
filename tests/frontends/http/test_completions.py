"""Completions, and the fields that it shares with Chat Completions."""

import pytest

from tests.frontends.http.served import BODIES
from tests.serving.stand_in import logprob
from tests.serving.toy import BOS, EOS, byte_ids, ids

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = ids("▁Hello", "▁world")


def test_a_prompt_has_the_ids_that_grpc_gives_it_bos_included(toy):
    toy.grpc.generate("Hello")
    over_grpc = toy.last.token_ids
    [choice] = toy.ok(TEXT, return_token_ids=True)["choices"]
    assert toy.last.token_ids == choice["prompt_token_ids"] == over_grpc and over_grpc[0] == BOS
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == (" Hello world", toy.answer, "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["a", "b c", "d"], [[5], [6, 7], [8]]])
def test_choices_are_numbered_across_prompts(toy, prompts, stream):
    toy.answer = [*WORDS, EOS]
    options = {"stream": stream, "stream_options": {"include_usage": True}, "return_token_ids": True}
    reply = toy.ok(TEXT, prompt=prompts, n=2, **options)
    chunks, texts, given = reply if stream else [reply], [""] * 6, {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
        given.setdefault(choice["index"], choice.get("prompt_token_ids"))
    want = [toy.grpc.score(each).token_ids if isinstance(each, str) else each for each in prompts]
    assert [text.strip() for text in texts] == ["Hello world"] * 6
    assert given == {index: want[index // 2] for index in range(6)}
    usage = chunks[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sum(map(len, want)), 18)


def test_one_bad_prompt_refuses_the_call_and_frees_the_rest(toy):
    toy.answer = ()
    assert "99999" in toy.refusal(TEXT, prompt=[[5], [99999], [6]], stream=True)
    assert not any(replica.requests for replica in toy.service.fleet.router.replicas)


def test_logprobs_list_the_chosen_token_beside_the_likeliest(toy):
    toy.answer = [*WORDS, EOS]
    assert toy.ok(TEXT, logprobs=1)["choices"][0]["logprobs"] == {
        "tokens": [" Hello", " world", "</s>"],
        "token_logprobs": [logprob(token) for token in toy.answer],
        "top_logprobs": [
            {"<unk>": 0, name: logprob(token)}
            for name, token in zip([" Hello", " world", "</s>"], toy.answer, strict=True)
        ],
        "text_offset": [0, 6, 12],
    }


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_grpc_does(toy, max_tokens):
    toy.answer, scored = WORDS, toy.grpc.score("a é b")
    before = len(toy.replica.requests)
    reply = toy.ok(TEXT, prompt="a é b", echo=True, logprobs=0, max_tokens=max_tokens, cache_salt="mine")
    [choice], requests = reply["choices"], toy.replica.requests[before:]
    assert (choice["text"], choice["finish_reason"]) == ("a é b" + " Hello" * max_tokens, "length")
    assert choice["logprobs"]["token_logprobs"] == [None, *scored.logprobs, *map(logprob, WORDS[:max_tokens])]
    assert choice["logprobs"]["tokens"][:6] == ["<s>", " ", "a", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 2, 3, 4, 5][: 8 + max_tokens]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8, max_tokens)
    assert [each.score for each in requests] == [True, False][: 1 + max_tokens]
    assert (
        {each.cache_salt for each in requests} == {toy.last.cache_salt} != {toy.replica.requests[before - 1].cache_salt}
    )


def test_echo_of_token_ids_is_their_text(toy):
    assert toy.ok(TEXT, prompt=WORDS, echo=True, max_tokens=0)["choices"][0]["text"] == "Hello world"
    assert "max_tokens=0" in toy.refusal(TEXT, max_tokens=0)


def test_prompt_logprobs_are_the_same_on_every_api_that_has_them(toy):
    over_grpc = toy.grpc.generate(messages=BODIES[CHAT]["messages"], prompt_logprobs=2).prompt
    assert over_grpc == toy.grpc.score(token_ids=over_grpc.token_ids, logprobs=2)
    chat = toy.ok(CHAT, prompt_logprobs=2)["prompt_logprobs"]
    assert chat == toy.ok(TEXT, prompt=over_grpc.token_ids, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert chat[0] is None and chat[1]["1"] == {"logprob": logprob(1), "rank": 2, "decoded_token": "<s>"}
    chosen = [
        position[str(token)]["logprob"] for position, token in zip(chat[1:], over_grpc.token_ids[1:], strict=True)
    ]
    assert chosen == over_grpc.logprobs


def test_the_bytes_of_logprobs_join_to_the_reply(toy):
    toy.answer = [*WORDS, *byte_ids("🦩".encode()), EOS]
    [choice] = toy.ok(CHAT, logprobs=True)["choices"]
    joined = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert joined.decode() == choice["message"]["content"] == " Hello world🦩"


def test_min_tokens_reaches_the_sampler_and_holds_stop_strings_back(toy):
    toy.answer = WORDS * 3
    [choice] = toy.ok(TEXT, min_tokens=3, stop="Hello", stop_token_ids=[9])["choices"]
    assert (choice["text"], choice["stop_reason"]) == (" Hello world Hello world ", "Hello")
    assert (toy.last.sampling.min_tokens, set(toy.last.sampling.early_stop_ids)) == (3, {9, EOS})
    assert "min_tokens=5" in toy.refusal(TEXT, min_tokens=5, max_tokens=4)
    assert "min_tokens" in toy.refusal(TEXT, min_tokens=1, structured_outputs={"regex": "a"})


def test_the_stop_string_can_stay_in_the_text(toy):
    toy.answer = WORDS * 2
    assert toy.ok(TEXT, stop="wor", include_stop_str_in_output=True)["choices"][0]["text"] == " Hello wor"
    assert toy.grpc.generate("a", stop="wor", include_stop_str_in_output=True).text == " Hello wor"


def test_line_separators_in_a_stream_split_no_event(toy):
    toy.answer = [*byte_ids("a\u2028b\x85c".encode()), EOS]
    assert "".join(chunk["choices"][0]["text"] for chunk in toy.ok(TEXT, stream=True)) == "a\u2028b\x85c"


def test_running_usage_is_sent_when_asked_for(toy):
    chunks = toy.ok(CHAT, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == len(toy.answer) and chunks[-1]["choices"] == []
