"""The whole path, from the gRPC client to the ranks and back, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from tests.support.checkpoints import quantize_to_gptq, write_tiny_llama
from tests.support.logprobs import assert_close_to, assert_logprobs_agree

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = (
    "The ferry left the harbour at six, before the fog had lifted. Its pilot knew the channel by the sound of the "
    "bell buoys, and she kept the engine slow until the last of them was behind her. On deck, a boy counted gulls. "
)


@pytest.fixture(scope="module")
def smol(smol_folder):
    return LlamaForCausalLM.from_pretrained(smol_folder, dtype=torch.float32), AutoTokenizer.from_pretrained(
        smol_folder
    )


def check_generation(client, model, prompt, device, **options):
    result = client.generate(token_ids=prompt, max_tokens=12, ignore_eos=True, logprobs=0, **options)
    assert_logprobs_agree(model, prompt + result.token_ids, result.logprobs, exact=device == "cpu")
    return result


def test_smollm2_agrees_with_transformers_alone_in_a_batch_chunked_and_cached(serve_on, smol_folder, smol, device):
    model, tokenizer = smol
    story = tokenizer.encode(STORY * 14)
    with serve_on(smol_folder, step_tokens=300) as client:
        chat = client.generate(messages=QUESTION, max_tokens=24, temperature=0, logprobs=0)
        assert "Paris" in chat.text
        prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
        assert_logprobs_agree(model, prompt + chat.token_ids, chat.logprobs, exact=device == "cpu")

        def check(prompt):
            return check_generation(client, model, prompt, device, temperature=0.8, seed=len(prompt))

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(check, [story[start : start + 9 * start] for start in range(1, 7)]))
        assert len(story) > 600 and check(story).cached_tokens == 0
        assert check(story[:-5]).cached_tokens > 580
        assert check(story[:200] + story[7:300]).cached_tokens == 192
        assert_logprobs_agree(model, story, client.score(token_ids=story).logprobs, exact=device == "cpu")


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_smollm2_on_several_ranks_agrees_with_transformers(serve_on, smol_folder, smol, device, ranks):
    model, tokenizer = smol
    story = tokenizer.encode(STORY)
    with serve_on(smol_folder, ranks) as client:
        check_generation(client, model, story, device, temperature=1)
        assert_logprobs_agree(model, story, client.score(token_ids=story).logprobs, exact=device == "cpu")


def test_two_and_three_ranks_give_the_logits_of_one(serve_on, device, tmp_path):
    """Seven heads of 64 on one KV head's group, so cuts fall inside quantization groups and ranks share the head."""
    shape = {"hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1, "intermediate_size": 896}
    write_tiny_llama(tmp_path, vocab_size=1001, attention_bias=True, mlp_bias=True, **shape)
    model = quantize_to_gptq(tmp_path, tmp_path / "int4", symmetric=False)
    ids = torch.randint(1001, (500,), generator=torch.Generator().manual_seed(0)).tolist()
    scores = {}
    for ranks in (1, 2, 3):
        with serve_on(tmp_path / "int4", ranks) as client:
            score = client.score(token_ids=ids, logprobs=20)
            scores[ranks] = torch.tensor(
                [[own, *top.values()] for own, top in zip(score.logprobs, score.top_logprobs, strict=True)]
            )
            check_generation(client, model, ids[:20], device, temperature=1)
            check_generation(client, model, ids[:480], device, temperature=1)
    assert_logprobs_agree(model, ids, scores[1][:, 0].tolist(), exact=device == "cpu")
    for ranks in (2, 3):
        assert_close_to(scores[ranks], scores[1], exact=device == "cpu")
