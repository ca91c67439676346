"""Compares our logprobs with those of a float32 transformers model."""

import torch


def assert_close_to(got, want, exact, deep=False):
    """`exact` is for the CPU, which computes in float32. `deep` is for a real model, with its many layers.

    For scale beside the GPU's bounds: transformers' own bf16 pass on a CPU is off by up to 0.10, and by 0.01 to 0.03
    on average, on the tiny models; and by up to 0.40, and 0.04 on average, on 53 tokens of prose with SmolLM2-135M.
    """
    error = (torch.as_tensor(got) - want).abs()
    largest, mean = (2e-3, 2e-4) if exact else (0.5 if deep else 0.25, 0.06)
    assert error.max() < largest and error.mean() < mean, f"largest error {error.max():.4f}, mean {error.mean():.4f}"


def logprobs_of(model, token_ids, count):
    """Those of the last `count` tokens."""
    ids = torch.tensor(token_ids)
    with torch.inference_mode():
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0]


def assert_logprobs_agree(model, token_ids, logprobs, exact):
    """`logprobs` are those of the last of `token_ids`."""
    assert_close_to(
        logprobs,
        logprobs_of(model, token_ids, len(logprobs)),
        exact,
        deep=model.config.get_text_config().num_hidden_layers > 20,
    )
