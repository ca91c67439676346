"""What only several ranks do, through the whole server."""

import pytest
import torch
from transformers import LlamaForCausalLM

from oarlock.core.errors import OarlockError
from tests.support.checkpoints import write_tiny_llama
from tests.support.families import MIXTURES, write_family, write_mixture
from tests.support.logprobs import assert_as_accurate_as_transformers, assert_logprobs_agree

PROMPT = list(range(5, 25))
SHAPE = {"vocab_size": 1001, "hidden_size": 384, "num_attention_heads": 6}


def check(client, model, exact, **options):
    result = client.generate(token_ids=PROMPT, max_tokens=30, ignore_eos=True, logprobs=0, seed=1, **options)
    assert_logprobs_agree(model, PROMPT + result.token_ids, result.logprobs, exact)
    return result.token_ids


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_peer_all_reduce_matches_transformers(serve, tmp_path, ranks):
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path, **SHAPE), dtype=torch.float32)
    sizes = {"gpus": ranks, "share_gpu": True, "kv_tokens": 2048, "max_streams": 4, "step_tokens": 64}
    with serve(tmp_path, device="cuda", all_reduce="peer", **sizes) as client:
        check(client, model, exact=False, temperature=1)
        assert_logprobs_agree(model, PROMPT * 4, client.score(token_ids=PROMPT * 4).logprobs, exact=False)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("all_reduce", ["nccl", "peer"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-moe", "deepseek-v3"])
def test_recurrent_expert_and_latent_models_match_transformers(serve, tmp_path, family, ranks, all_reduce):
    model = write_mixture(family, tmp_path, exact=False) if family in MIXTURES else write_family(family, tmp_path)
    sizes = {"gpus": ranks, "share_gpu": True, "kv_tokens": 2048, "max_streams": 4, "step_tokens": 64}
    with serve(tmp_path, device="cuda", all_reduce=all_reduce, **sizes) as client:  # Steps of 64 tokens, then 15.
        logprobs = client.score(token_ids=PROMPT * 4).logprobs
    assert_as_accurate_as_transformers(model, PROMPT * 4, logprobs, exact=False)


def test_the_peer_all_reduce_is_refused_on_a_cpu(serve, tmp_path):
    with pytest.raises(OarlockError, match="needs GPUs"), serve(write_tiny_llama(tmp_path), gpus=2, all_reduce="peer"):
        pass


def test_ranks_speculate_and_report_it(serve_on, device, tmp_path):
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path, **SHAPE), dtype=torch.float32)
    with serve_on(tmp_path, 2, speculation="always", step_tokens=64) as client:
        for options in ({"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1}):
            check(client, model, device == "cpu", **options)
        [replica] = client.status().replicas
    assert replica.guesses > replica.right_guesses > replica.guesses / 3
