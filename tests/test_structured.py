"""Structured output through the whole server, judged by jsonschema and re. A random model tries every way out."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import psutil
import pytest
from transformers import LlamaForCausalLM

from tests.cli.process import is_running
from tests.serving.expect import eventually, status
from tests.serving.toy import EOS, VOCAB_SIZE, ids, write_toy
from tests.support.checkpoints import write_tiny_llama
from tests.support.logprobs import assert_logprobs_agree
from tests.support.schemas import BOAT, random_schema

PROMPT = ids("▁Hello", "▁world") * 10
LONG = "([a-e]{3} [0-9]{2},){9}"
SUMS = {
    "lark": 'start: sum\nsum: DIGIT | "(" DIGIT "+" sum ")"\nDIGIT: /[0-9]/',
    "gbnf": 'root ::= [0-9] | "(" [0-9] "+" root ")"',
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE, hidden_size=128)
    return write_toy(folder, {"config.json": (folder / "config.json").read_text()})


@pytest.fixture(scope="module", params=[1, 2], ids=["1-rank", "2-ranks"])
def client(request, serve, device, folder):
    """Steps are small enough for equal bits in any batch, and the pool so small that streams are preempted."""
    sizes = {"kv_tokens": 384, "max_streams": 8, "step_tokens": 32, "speculation": "always"}
    with serve(folder, device=device, gpus=request.param, share_gpu=True, **sizes) as client:
        yield client


def generate_all(client, calls):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda call: client.generate(token_ids=PROMPT, timeout=120, **call), calls))


def mask_worker_of(client):
    [mask_worker] = psutil.Process(client.status().replicas[0].ranks[0].pid).children()
    return mask_worker


def test_each_kind_is_matched_in_one_batch_beside_speculating_streams(client, device, folder):
    choices = ["Hello world", "Hello", 'a "é" 😀', ""]
    kinds = [
        {"json_schema": BOAT},
        {"regex": LONG},
        {"choices": choices},
        *({"grammar": each} for each in SUMS.values()),
    ]
    kinds.append({"max_tokens": 60, "ignore_eos": True})
    filters = [{"temperature": 0}, {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "presence_penalty": 1}]
    results = generate_all(client, [kind | each | {"seed": 1, "logprobs": 2} for each in filters for kind in kinds])
    for boat, long, choice, *sums, _ in (results[: len(kinds)], results[len(kinds) :]):
        jsonschema.validate(json.loads(boat.text), BOAT)
        assert re.fullmatch(LONG, long.text) and choice.text in choices
        for each in sums:
            assert re.fullmatch(r"(\(\d\+)*\d\)*", each.text) and each.text.count("(") == each.text.count(")")
        assert {(each.finish_reason, each.token_ids[-1]) for each in (boat, long, choice, *sums)} == {("stop", EOS)}
    model = LlamaForCausalLM.from_pretrained(folder).float()
    for result in results:  # So every rank went on from the masked token, and the logprobs are the model's own.
        assert_logprobs_agree(model, PROMPT + result.token_ids, result.logprobs, exact=device == "cpu")
    assert client.status().replicas[0].right_guesses


def test_random_schemas_are_obeyed(client):
    schemas = [random_schema(random.Random(seed)) for seed in range(12)]
    calls = [{"json_schema": schema, "seed": 5, "temperature": 2} for schema in schemas]
    for schema, result in zip(schemas, generate_all(client, calls), strict=True):
        jsonschema.validate(json.loads(result.text), schema)


def test_other_options_are_honoured(client):
    many = client.generate(messages=[{"role": "user", "content": "Hello"}], regex="[a-e]{8}", n=3, seed=0)
    assert len({each.text for each in many.choices if re.fullmatch("[a-e]{8}", each.text)}) == 3
    bias = dict(zip(ids("a", "H"), (90, 100), strict=True)) | {EOS: 100}
    biased, short, stopped = generate_all(
        client,
        [{"regex": "[a-e]{4}", "logit_bias": bias}, {"regex": "a{9}", "max_tokens": 2}, {"regex": "abc", "stop": "c"}],
    )
    assert [(each.text, each.finish_reason) for each in (biased, short, stopped)] == [
        ("aaaa", "stop"),
        ("aa", "length"),
        ("ab", "stop"),
    ]
    assert client.generate(token_ids=PROMPT, choices=["a"]).cached_tokens == 16


def test_a_bad_constraint_is_refused_and_harms_no_stream(client):
    with closing(client.stream(token_ids=PROMPT, regex=LONG)) as stream:
        text = next(stream).text
        with status("INVALID_ARGUMENT", "json_schema: the keyword uniqueItems"):
            client.generate(token_ids=PROMPT, json_schema={"type": "array", "uniqueItems": True})
        with status("INVALID_ARGUMENT", "unclosed group"):
            list(client.stream(token_ids=PROMPT, regex="(", n=2))
        with status("INVALID_ARGUMENT", "grammar: no text can match it"):  # It shows only after some tokens.
            client.generate(token_ids=PROMPT, grammar='start: "a".."e" "a".."e" loop\nloop: loop')
        assert re.fullmatch(LONG, text + "".join(chunk.text for chunk in stream))
    eventually(lambda: client.model_info().used_pages == 0)


@pytest.mark.parametrize("fault", ["suspend", "kill"])
def test_late_or_lost_masks_hold_up_no_one_and_change_no_token(client, fault):
    options = {"token_ids": PROMPT, "regex": "[a-e ]{200}", "seed": 3, "timeout": 120}
    want, mask_worker = client.generate(**options).token_ids, mask_worker_of(client)
    with closing(client.stream(**options)) as stream:
        tokens = next(stream).token_ids
        getattr(mask_worker, fault)()
        try:
            assert len(client.generate(token_ids=PROMPT, max_tokens=20, ignore_eos=True, timeout=60).token_ids) == 20
        finally:
            if fault == "suspend":
                mask_worker.resume()
        assert tokens + [token for chunk in stream for token in chunk.token_ids] == want
    assert client.status().replicas[0].restarts == 0


@pytest.mark.full
def test_a_frozen_mask_worker_is_replaced_and_new_files_do_not_reach_the_next(serve_on, folder, tmp_path):
    options = {"token_ids": PROMPT, "regex": "[0-9]{200}", "seed": 3, "timeout": 120}
    with serve_on(shutil.copytree(folder, tmp_path / "model"), step_tokens=32, hang_seconds=4) as client:
        file = tmp_path / "model" / "tokenizer.json"
        file.write_text(file.read_text().replace("0x3", "0x_").replace("0x6", "0x3").replace("0x_", "0x6"))
        want, frozen = client.generate(**options).text, mask_worker_of(client)
        with closing(client.stream(**options)) as stream:
            text = next(stream).text
            frozen.suspend()
            assert client.generate(**options).text == text + "".join(chunk.text for chunk in stream) == want
        assert want.isdecimal() and not is_running(frozen) and client.status().replicas[0].restarts == 0


@pytest.mark.full
def test_a_stream_goes_on_within_its_constraint_after_its_rank_dies(serve_on, folder):
    options = {"token_ids": PROMPT, "regex": "([a-e]{3} [0-9]{2},){40}", "seed": 3}
    with serve_on(folder, step_tokens=32) as client:
        want, mask_worker = client.generate(**options).text, mask_worker_of(client)
        with closing(client.stream(**options)) as stream:
            text = next(stream).text
            mask_worker.parent().kill()
            assert text + "".join(chunk.text for chunk in stream) == want
        assert client.status().replicas[0].restarts == 1 and not is_running(mask_worker)


@pytest.mark.full
def test_a_real_model_obeys_with_the_same_tokens_whether_or_not_others_speculate(serve_on, smol_folder):
    asked = [
        ("Describe a rowing boat in JSON.", {"json_schema": BOAT}),
        ("What is the capital of France?", {"choices": ["Rome", "Paris", "Oslo"]}),
        ("Write the date of the first Moon landing.", {"regex": "[0-9]{4}-[0-9]{2}-[0-9]{2}"}),
        ("Count from one to twenty.", {"max_tokens": 40}),
    ]
    calls = [{"messages": [{"role": "user", "content": text}], "temperature": 0} | each for text, each in asked]
    texts = {}
    for mode in ("off", "always"):
        with serve_on(smol_folder, speculation=mode, step_tokens=32) as client, ThreadPoolExecutor(4) as threads:
            texts[mode] = list(threads.map(lambda call: client.generate(**call).text, calls))
            assert bool(client.status().replicas[0].right_guesses) == (mode == "always")
    boat, city, date, _ = texts["off"]
    jsonschema.validate(json.loads(boat), BOAT)
    assert city == "Paris" and re.fullmatch(r"\d{4}-\d\d-\d\d", date) and texts["always"] == texts["off"]
