"""Compares our logprobs with those of a float32 transformers model."""

from functools import lru_cache

import torch


def assert_close_to(got, want, exact, deep=False):
    """`exact` is for the CPU, which computes in float32. `deep` is for a real model, with its many layers.

    For scale beside the GPU's bounds: transformers' own bf16 pass on a CPU is off by up to 0.10, and by 0.01 to 0.03
    on average, on the tiny models; and by up to 0.40, and 0.04 on average, on 53 tokens of prose with SmolLM2-135M.
    """
    error = (torch.as_tensor(got) - want).abs()
    largest, mean = (2e-3, 2e-4) if exact else (0.5 if deep else 0.25, 0.06)
    assert error.max() < largest and error.mean() < mean, f"largest error {error.max():.4f}, mean {error.mean():.4f}"


def _distributions(model, token_ids, count):
    with torch.inference_mode():
        return model(torch.tensor(token_ids)[None, :-1], logits_to_keep=count).logits[0].float().log_softmax(-1)


def _of_last_tokens(distributions, token_ids):
    return distributions.gather(1, torch.tensor(token_ids)[-len(distributions) :, None])[:, 0]


def _is_deep(model):
    return model.config.get_text_config().num_hidden_layers > 20


def logprobs_of(model, token_ids, count):
    """Those of the last `count` tokens."""
    return _of_last_tokens(_distributions(model, token_ids, count), token_ids)


def assert_logprobs_agree(model, token_ids, logprobs, exact):
    """`logprobs` are those of the last of `token_ids`."""
    assert_close_to(logprobs, logprobs_of(model, token_ids, len(logprobs)), exact, _is_deep(model))


def assert_as_accurate_as_transformers(model, token_ids, logprobs, exact):
    """Like `assert_logprobs_agree`, and bounds the kernels' error by that of transformers in bfloat16.

    `model` must be as it was loaded from its folder. In the emulator, our root-mean-square error on the tiny families
    is 0.4 to 0.85 times transformers'. An attention scale that is 3% off makes it 2.2 for Gemma 3 and 2.8 for Llama 3.
    """
    count = len(logprobs)
    every = _distributions(model, token_ids, count)
    want = _of_last_tokens(every, token_ids)
    assert_close_to(logprobs, want, exact, _is_deep(model))
    if not exact:
        ours = (torch.tensor(logprobs) - want).square().mean().sqrt()
        theirs = (_distributions(_in_bfloat16(model), token_ids, count) - every).square().mean().sqrt()
        multiple = 1.25 * (1 + 2 / count**0.5)  # Ours is measured on one token a position, so it varies when few.
        assert ours < multiple * theirs, f"{ours / theirs:.2f} times the error of bfloat16, over {count} tokens"


@lru_cache(1)
def _in_bfloat16(model):
    """Loaded afresh, since a cast would round RoPE's frequencies too."""
    return type(model).from_pretrained(model.name_or_path, dtype=torch.bfloat16, experts_implementation="eager")
