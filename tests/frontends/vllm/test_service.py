"""vLLM's service, called through its own stubs and through grpcurl."""

import hashlib
import io
import json
import shutil
import subprocess
import zipfile
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.json_format import Parse

from oarlock.api import generation_pb2 as pb
from oarlock.core.requests import Constraint, Sampling
from tests.serving.expect import eventually, status
from tests.serving.stand_in import emits, logprob
from tests.serving.toy import EOS, ids

vllm = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
stubs = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc")
common = pytest.importorskip("smg_grpc_proto.generated.common_pb2")


@pytest.fixture
def engine(drive):
    @contextmanager
    def engine(*args, **options):
        with drive(*args, **options) as (client, replica), grpc.insecure_channel(client.address) as channel:
            yield stubs.VllmEngineStub(channel), replica

    return engine


def request(stream=False, request_id="", **sampling):
    tokenized = {"input_ids": [5, 6]}
    return vllm.GenerateRequest(request_id=request_id, tokenized=tokenized, sampling_params=sampling, stream=stream)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def test_a_stream_sends_every_token_in_a_chunk_and_the_total_at_the_end(engine):
    tokens = [*ids("a", "b", "c"), EOS]
    with engine(emits(tokens)) as (stub, _):
        *chunks, last = stub.Generate(request(stream=True, logprobs=2))
        wholes = [response.complete for response in stub.Generate(request(n=2))]
    assert [token for each in chunks for token in each.chunk.token_ids] == tokens
    assert [value for each in chunks for value in each.chunk.output_logprobs.token_logprobs] == [*map(logprob, tokens)]
    assert chunks[0].chunk.output_logprobs.top_logprobs[0].token_ids == [0, 1]
    assert (last.complete.completion_tokens, last.complete.prompt_tokens, last.complete.matched_token_id) == (4, 2, EOS)
    assert sorted((whole.index, whole.output_ids[:]) for whole in wholes) == [(0, tokens), (1, tokens)]


def test_text_goes_in_and_a_stop_string_is_matched(engine):
    with engine(emits(ids("aE", "N", "Db"))) as (stub, _):
        [response] = stub.Generate(vllm.GenerateRequest(text="Hello", sampling_params={"stop": ["END"]}))
    assert (response.complete.matched_stop_str, response.complete.completion_tokens) == ("END", 3)


def test_zero_means_unset_except_for_temperature_and_seed(engine):
    with engine(files={"generation_config.json": {"top_k": 5}}) as (stub, replica):
        list(stub.Generate(request(max_tokens=1, seed=-1)))
        list(stub.Generate(request(max_tokens=1, seed=0, temperature=0, logit_bias={7: 2})))
        assert json.loads(stub.GetModelInfo(vllm.GetModelInfoRequest()).default_sampling_params_json) == {"top_k": 5}
    expected = [Sampling(temperature=1.0, seed=2**64 - 1), Sampling(logit_bias={7: 2.0})]
    assert [each.sampling for each in replica.requests] == expected


def test_each_constraint_reaches_the_replica(engine):
    cases = [
        ({"json_schema": "{}"}, Constraint("json_schema", "{}")),
        ({"json_object": True}, Constraint("json_schema", '{"type": "object"}')),
        ({"json_object": False}, None),
        ({"regex": ""}, Constraint("regex", "")),
        ({"grammar": "g"}, Constraint("grammar", "g")),
        ({"choice": {"choices": ["a", "é"]}}, Constraint("choices", '["a", "é"]')),
    ]
    with engine() as (stub, replica):
        for fields, constraint in cases:
            list(stub.Generate(request(max_tokens=1, **fields)))
            assert replica.requests[-1].constraint == constraint


def test_what_cannot_be_honoured_is_refused(engine, caplog):
    with engine() as (stub, replica):
        for field, value in [
            ("structural_tag", "{}"),
            ("max_tokens", 2**32 - 1),
        ]:
            with status("INVALID_ARGUMENT", field):
                list(stub.Generate(request(**{field: value})))
        with status("UNIMPLEMENTED"):
            stub.Embed(vllm.EmbedRequest())
    assert not replica.requests and not caplog.records


def test_keys_are_needed_and_a_tenant_aborts_only_its_own(engine):
    with engine(context=10**6, settings={"api_key": ("one", "two")}) as (stub, replica):
        assert stub.HealthCheck(vllm.HealthCheckRequest()).healthy
        for name in ("Generate", "Abort", "GetModelInfo", "GetServerInfo", "GetTokenizer"):
            with status("UNAUTHENTICATED"):
                list(getattr(stub, name)(vllm.GenerateRequest()))
        kept, aborted = (stub.Generate(request(True, "same"), metadata=bearer(key)) for key in ("one", "two"))
        next(kept), next(aborted)
        stub.Abort(vllm.AbortRequest(request_ids=["same", "absent"]), metadata=bearer("two"))
        with status("CANCELLED", "aborted"):
            list(aborted)
        eventually(lambda: replica.cancelled)
        assert stub.GetServerInfo(vllm.GetServerInfoRequest(), metadata=bearer("one")).active_requests == 1
        kept.cancel()


def test_the_tokenizer_can_be_fetched(engine, tmp_path):
    with engine() as (stub, _):
        chunks = list(stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert zipfile.ZipFile(io.BytesIO(data)).read(name) == (tmp_path / name).read_bytes()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_finds_both_services_by_reflection(drive):
    def call(method, message, reply):
        command = ["grpcurl", "-plaintext", "-H", "authorization: Bearer k", "-d", json.dumps(message)]
        return Parse(subprocess.check_output([*command, client.address, method]), reply)

    with drive(settings={"api_key": ("k",)}) as (client, _):
        ours = call("oarlock.v1.Generation/Generate", {"prompt": "Hello", "max_tokens": 2}, pb.GenerateResponse())
        theirs = call(
            "vllm.grpc.engine.VllmEngine/Generate",
            {"text": "Hello", "sampling_params": {"max_tokens": 2}},
            vllm.GenerateResponse(),
        )
    assert ours.choices[0].token_ids == theirs.complete.output_ids == ids("a", "a")
