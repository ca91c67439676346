"""One rank against transformers, on every back end."""

import random

import pytest
import torch
from transformers import LlamaForCausalLM

from oarlock.core.plan import Admission, PageGrant, Segment, StepPlan
from oarlock.core.requests import Request, Sampling
from oarlock.models.tensors import VectorSpec
from oarlock.weights.formats.decode_copies import make_copy
from oarlock.weights.formats.lora import LoraWeight
from oarlock.weights.sources.source import open_source
from tests.runner.harness import LocalRank
from tests.support.checkpoints import quantize_to_gptq, write_tiny_llama
from tests.support.logprobs import assert_close_to, assert_logprobs_agree, logprobs_of
from tests.weights.helpers import edited_tensors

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
    for pages in rank.decoder.kv_cache.layers.values():
        for part in pages[:2]:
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
        pytest.skip("promised of the kernels, not of torch's matmuls")
    rank = LocalRank(checkpoint[0], target, pages=512, max_streams=32, step_tokens=32, prefix_cache=False).warm_up()
    batch = prompts(400, *range(1, 32))
    among_others = generate(rank, batch, 60)
    for index in (0, 1, 20):
        assert generate(rank, [batch[index]], 60) == [among_others[index]]


def test_a_decode_copy_serves_decoding_and_leaves_prefill_exact(target, tmp_path):
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path), dtype=torch.float32)
    (prompt,) = prompts(40)
    ((token_ids, logprobs),) = generate(LocalRank(tmp_path, target, decode_weights="int4").warm_up(), [prompt], 20)
    with torch.inference_mode():
        exact = model(torch.tensor([prompt]))
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.copy_(make_copy(module.weight.bfloat16(), "int4").dequantize(torch.float32))
        copied = model(torch.tensor([token_ids[:-1]]), past_key_values=exact.past_key_values)
    want = torch.cat((exact.logits[0, -1:], copied.logits[0])).log_softmax(-1)[range(20), token_ids]
    assert_close_to(logprobs, want, exact=target is None)


@pytest.mark.parametrize("scale_name", [None, "{0}_scale", "{0}_proj.{0}_scale"])
def test_fp8_kv_halves_the_pool_and_stays_near_transformers(target, tmp_path, scale_name):
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path), dtype=torch.float32)
    with edited_tensors(tmp_path) as tensors:  # The same model, whose keys and values would clip without their scales.
        for layer in range(2 if scale_name else 0):
            module = f"model.layers.{layer}.self_attn"
            for role, reader, scale in (("k", "q", 4096.0), ("v", "o", 1024.0)):
                tensors[f"{module}.{role}_proj.weight"] *= scale
                tensors[f"{module}.{reader}_proj.weight"] /= scale
                tensors[f"{module}.{scale_name.format(role)}"] = torch.tensor(scale)
    rank = LocalRank(tmp_path, target, fp8_kv=True).warm_up()
    assert rank.decoder.kv_cache.token_bytes == 2 * 2 * 2 * 64
    batch = prompts(200, 9)
    for prompt, (token_ids, logprobs) in zip(batch, generate(rank, batch, 30), strict=True):
        assert 0.01 < (torch.tensor(logprobs) - logprobs_of(model, prompt + token_ids, 30)).abs().mean() < 0.15


def test_an_adapter_applies_over_act_order_weights(target, tmp_path):
    """The kernels keep such weights' columns in another order, which the adapter must follow."""
    write_tiny_llama(tmp_path, intermediate_size=424)
    rank = LocalRank(tmp_path, target, random_weights="int4-act-order", lora_folder=".", max_lora_rank=12).warm_up()
    model = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    source = open_source(tmp_path, rank.spec, rank.context.buffers.device, "int4-act-order")
    adapter, generator = {}, torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        module, shape = name.removesuffix(".weight"), tuple(parameter.shape)
        if parameter.ndim == 1:
            parameter.data = source.vector(VectorSpec(name, *shape)).float().cpu()
            continue
        parameter.data = source.linear(module, shape, *map(range, shape)).dequantize(torch.float32).cpu()
        if module.endswith("_proj") and not module.endswith("0.self_attn.k_proj"):
            lora_a, lora_b = (torch.randn(size, generator=generator) for size in ((11, shape[1]), (shape[0], 11)))
            adapter[module] = LoraWeight(lora_a / shape[1] ** 0.5, lora_b / 6)
            parameter.data += adapter[module].lora_b @ adapter[module].lora_a

    with rank.context.buffers.on(rank.stream):
        rank.runner.load_adapter(1, adapter)
        for (prompt,) in (prompts(20), prompts(90)):
            admission = Admission(0, prompt, len(prompt), WITH_LOGPROBS, score=True, adapter=1)
            segment = Segment(0, 0, len(prompt) - 1, len(prompt) - 1)
            rank.runner.launch(StepPlan([admission], [PageGrant(0, 0, list(range(6)))], [segment]))
            assert_logprobs_agree(model, prompt, rank.runner.collect().logprobs, exact=target is None)
