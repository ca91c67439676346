"""One rank against transformers, on every back end."""

import random

import pytest
import torch
from transformers import LlamaForCausalLM

from oarlock.core.requests import Request, Sampling
from tests.kernels.rig import Target
from tests.runner.harness import LocalRank
from tests.support.checkpoints import quantize_to_gptq, write_tiny_llama
from tests.support.logprobs import assert_logprobs_agree

ODD = {
    "vocab_size": 301,
    "hidden_size": 216,
    "intermediate_size": 333,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 40,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
}
WITH_LOGPROBS = Sampling(temperature=1, seed=5, logprobs=0)


@pytest.fixture(
    params=[
        "reference",
        pytest.param("gpu-native", marks=pytest.mark.gpu),
        pytest.param("gpu-portable", marks=pytest.mark.gpu),
    ]
)
def target(request):
    if request.param != "reference":
        return Target(False, request.param == "gpu-portable", request.config.cache.mkdir("kernels"))


@pytest.fixture(scope="module", params=["bf16", "odd-fp16", "int4", "mixed"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "odd-fp16":
        write_tiny_llama(folder, dtype=torch.float16, **ODD)
    else:
        write_tiny_llama(folder)
    if request.param in ("int4", "mixed"):
        left_alone = ("0.self_attn.k_proj", "1.mlp.up_proj") if request.param == "mixed" else ()
        return folder / "int4", quantize_to_gptq(folder, folder / "int4", 64, request.param == "int4", left_alone)
    return folder, LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def prompts(*lengths):
    pick = random.Random(sum(lengths))
    return [[pick.randrange(256) for _ in range(length)] for length in lengths]


def generate(rank, token_lists, max_tokens):
    return rank.run(*(Request(i, ids, max_tokens, WITH_LOGPROBS) for i, ids in enumerate(token_lists)))


def test_logprobs_match_transformers_through_every_path(checkpoint, target):
    folder, model = checkpoint
    rank = LocalRank(folder, target, pages=56, step_tokens=300).warm_up()
    for pages in rank.decoder.pool.layers.values():
        for part in pages:
            part.fill_(torch.nan)
    torch.get_device_module(rank.context.buffers.device).synchronize()
    shared = prompts(100)[0]
    for batch, max_tokens in (
        (prompts(17), 5),  # One small graph.
        (prompts(70, 1, 45), 5),  # A larger one.
        (prompts(450, 200), 5),  # Consecutive pages, in chunks.
        ([shared], 1),
        ([shared + tail for tail in prompts(380, 90, 2)], 5),  # From the prefix cache, so gathered.
        (prompts(*[100] * 8), 40),  # More than the pool holds, so some are preempted.
    ):
        for prompt, (token_ids, logprobs) in zip(batch, generate(rank, batch, max_tokens), strict=True):
            assert len(token_ids) == max_tokens
            assert_logprobs_agree(model, prompt + token_ids, logprobs, exact=target is None)
    (scored,) = prompts(400)
    ((_, logprobs),) = rank.run(Request(0, scored, score=True))
    assert len(logprobs) == 399
    assert_logprobs_agree(model, scored, logprobs, exact=target is None)


def test_a_request_has_the_same_bits_alone_and_among_others(checkpoint, target):
    if target is None:
        pytest.skip("promised of the kernels, not of torch's products")
    rank = LocalRank(checkpoint[0], target, pages=512, max_streams=32, step_tokens=32, prefix_cache=False).warm_up()
    batch = prompts(400, *range(1, 32))
    among_others = generate(rank, batch, 60)
    for index in (0, 1, 20):
        assert generate(rank, [batch[index]], 60) == [among_others[index]]
