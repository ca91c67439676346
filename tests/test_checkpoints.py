"""Checkpoints of every dialect and of awkward shapes give the logits of their dequantized weights."""

import pytest
import torch
from transformers import LlamaForCausalLM

from oarlock.core.errors import OarlockError, StartupError
from oarlock.core.requests import Request, Sampling
from tests.runner.harness import LocalRank
from tests.runner.test_runner import generate, prompts
from tests.support.checkpoints import (
    producer_answers,
    producer_checkpoint,
    producer_models,
    projections,
    quantize,
    write_tiny_llama,
)
from tests.support.families import write_family
from tests.support.logprobs import assert_close_to, assert_logprobs_agree
from tests.weights import writers
from tests.weights.helpers import K_PROJ, edited_json, edited_tensors, refused

PROMPT = prompts(60)[0]
# Half of 896 inputs is 3.5 groups of 128.
WIDTH_896 = {"hidden_size": 896, "intermediate_size": 896, "num_attention_heads": 14, "num_hidden_layers": 1}


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


def score(rank, token_ids=PROMPT):
    ((_, logprobs),) = rank.run(Request(0, token_ids, score=True))
    return logprobs


def check_in_process(folder, model, target, **settings):
    rank = LocalRank(folder, target, step_tokens=64, **settings).warm_up()
    assert_logprobs_agree(model, PROMPT, score(rank), exact=target is None)
    ((token_ids, logprobs),) = generate(rank, [PROMPT[:5]], 24)
    assert_logprobs_agree(model, PROMPT[:5] + token_ids, logprobs, exact=target is None)


def check_served(client, model, device):
    assert_logprobs_agree(model, PROMPT, client.score(token_ids=PROMPT).logprobs, exact=device == "cpu")
    result = client.generate(token_ids=PROMPT[:5], max_tokens=24, ignore_eos=True, logprobs=0, temperature=1, seed=0)
    assert_logprobs_agree(model, PROMPT[:5] + result.token_ids, result.logprobs, exact=device == "cpu")


def check_expected_logits(folder, expected, target):
    ids, want = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
    rank = LocalRank(folder, target, step_tokens=32, max_streams=2).warm_up()
    assert_close_to(score(rank, ids), want[range(len(ids) - 1), ids[1:]], exact=target is None)
    sampling = [Sampling(temperature=1, seed=length, logprobs=0) for length in range(1, len(ids) + 1)]
    results = rank.run(*(Request(each.seed, ids[: each.seed], 1, each) for each in sampling))
    tokens, logprobs = (torch.tensor(column) for column in zip(*results, strict=True))
    assert_close_to(logprobs, want.gather(1, tokens), exact=target is None)


@pytest.mark.parametrize("name", producer_models())
def test_a_producers_checkpoint_gives_its_expected_logits(name, target):
    check_expected_logits(producer_checkpoint(name), producer_answers(name), target)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", producer_models())
def test_a_producers_checkpoint_is_served_with_its_expected_logits(name, ranks, serve_on, device):
    expected = producer_answers(name)
    with serve_on(producer_checkpoint(name), ranks) as client:
        check_served_logits(client, expected, device)


def check_served_logits(client, expected, device):
    ids, want = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
    result = client.score(token_ids=[*ids, 0], logprobs=20)
    listed = torch.tensor([[token, *top] for token, top in zip(result.token_ids[1:], result.top_logprobs, strict=True)])
    got = [[own, *top.values()] for own, top in zip(result.logprobs, result.top_logprobs, strict=True)]
    assert_close_to(got, want.gather(1, listed), exact=device == "cpu")


@pytest.mark.parametrize(
    ("shape", "write", "ranks"),
    [
        pytest.param({}, projections(writers.gptq, group=32, act_order=True), 2, id="act-order"),
        full(WIDTH_896, projections(writers.gptq, group=128, bits=8, act_order=True), 3, id="act-order-uneven"),
        full(WIDTH_896, projections(writers.awq, group=128), 2, id="half-a-group"),
        pytest.param(WIDTH_896, projections(writers.compressed_fp8, block=(128, 128)), 2, id="half-a-block"),
        full(WIDTH_896, projections(writers.bitsandbytes, double=True), 4, id="14-heads-and-2-kv-heads-on-4"),
        full({"vocab_size": 32001}, lambda _, weight: writers.mlx(weight, bits=5), 2, id="odd-vocabulary"),
    ],
)
def test_any_split_between_ranks_gives_the_logits_of_one(tmp_path, shape, write, ranks, serve_on, device):
    model = quantize(write_tiny_llama(tmp_path, **shape), tmp_path / "quantized", write)
    with serve_on(tmp_path / "quantized", ranks) as client:
        check_served(client, model, device)


def test_more_ranks_than_query_heads_are_refused_before_loading(tmp_path, serve):
    (write_tiny_llama(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="--gpus 5 exceeds the model's 4 query heads"), serve(tmp_path, gpus=5):
        pytest.fail("it started")


def test_both_versions_of_gptq_give_the_same_logits(tmp_path, target):
    write_tiny_llama(tmp_path)
    scores = []
    for layout in ("gptq", "gptq_v2"):
        model = quantize(tmp_path, tmp_path / layout, projections(writers.gptq, symmetric=True, layout=layout))
        scores.append(score(LocalRank(tmp_path / layout, target, step_tokens=64).warm_up()))
    assert scores[0] == scores[1]
    assert_logprobs_agree(model, PROMPT, scores[0], exact=target is None)


def test_fused_projections_keep_their_own_fp8_scales(tmp_path, target):
    sizes = {"q_proj": 0.25, "k_proj": 4, "up_proj": 2}

    def write(name, weight):
        return name.endswith("_proj") and writers.compressed_fp8(weight * sizes.get(name.split(".")[-1], 1), (-1, -1))

    model = quantize(write_tiny_llama(tmp_path), tmp_path / "fp8", write)
    check_in_process(tmp_path / "fp8", model, target)


@pytest.mark.parametrize("tied", [False, True])
def test_every_module_keeps_its_own_width(tmp_path, tied, target):
    bits = {"embed_tokens": 6, "q_proj": 3, "k_proj": 8, "v_proj": 5, "gate_proj": 2, "down_proj": 8}
    own = {}

    def write(name, weight):
        written = writers.mlx(weight, bits.get(name.split(".")[-1], 4), 32 if ".1." in name else 64)
        own[name] = written.config
        return not name.endswith("1.mlp.up_proj") and written

    model = quantize(write_tiny_llama(tmp_path, tie_word_embeddings=tied), tmp_path / "mixed", write)
    with edited_json(tmp_path / "mixed" / "config.json") as config:
        config["quantization"] |= own
    check_in_process(tmp_path / "mixed", model, target)


@pytest.mark.parametrize(
    ("family", "write"),
    [
        ("phi3", projections(writers.gptq, group=128, act_order=True)),
        ("qwen2", projections(writers.awq, group=-1)),
        ("qwen3", projections(writers.modelopt, algorithm="NVFP4")),
        ("gemma3", projections(writers.bitsandbytes, kind="fp4")),
        ("gemma4", projections(writers.compressed_fp8, dtype=writers.E5M2)),
    ],
)
def test_other_families_may_be_quantized(tmp_path, family, write, target):
    write_family(family, tmp_path)
    check_in_process(tmp_path / "quantized", quantize(tmp_path, tmp_path / "quantized", write), target)


def test_rope_means_the_same_under_its_old_and_new_keys(tmp_path, target):
    scaling = {"rope_type": "linear", "factor": 4.0}
    write_tiny_llama(tmp_path, rope_parameters=scaling | {"rope_theta": 500000.0})
    model = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    check_in_process(tmp_path, model, target)
    with edited_json(tmp_path / "config.json") as config:
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": scaling}
    check_in_process(tmp_path, model, target)


@pytest.mark.parametrize("saved_copy", [False, True])
def test_a_tied_head_loads_with_or_without_a_saved_copy(tmp_path, saved_copy, target):
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path, tie_word_embeddings=True), dtype=torch.float32)
    with edited_tensors(tmp_path) as tensors:
        tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()} if saved_copy else {}
    check_in_process(tmp_path, model, target)


def test_a_tiny_temperature_or_top_p_is_greedy_on_a_float16_model(tmp_path, target):
    rank = LocalRank(write_tiny_llama(tmp_path, dtype=torch.float16), target, step_tokens=32).warm_up()
    samplings = [Sampling(), Sampling(temperature=1e-12), Sampling(temperature=1, top_p=1e-12)]
    greedy, *others = rank.run(*(Request(index, PROMPT[:5], 24, each) for index, each in enumerate(samplings)))
    assert len(greedy[0]) == 24 and others == [greedy, greedy]


def test_a_seed_draws_the_same_tokens_alone_and_in_another_slot_among_others(tmp_path, target):
    rank = LocalRank(write_tiny_llama(tmp_path), target, step_tokens=32).warm_up()
    requests = [Request(seed, PROMPT[:5], 24, Sampling(temperature=1, seed=seed)) for seed in range(39, 44)]
    together = [tuple(token_ids) for token_ids, _ in rank.run(*requests)]
    assert len(set(together)) == len(requests)
    assert [tuple(rank.run(request)[0][0]) for request in requests] == together


def test_a_missing_shard_stops_start_up_by_name(tmp_path, serve):
    LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path / "whole")).save_pretrained(
        tmp_path, max_shard_size="1MB"
    )
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with refused(f"{shard.name} is missing"), serve(tmp_path):
        pytest.fail("it started")


def test_a_missing_tensor_stops_start_up_by_name(tmp_path, serve):
    with edited_tensors(write_tiny_llama(tmp_path)) as tensors:
        del tensors[f"{K_PROJ}.weight"]
    with pytest.raises(OarlockError, match=f"{K_PROJ}.weight is missing"), serve(tmp_path):
        pytest.fail("it started")
