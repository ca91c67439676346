"""Compares our logprobs with those of a float32 transformers model."""

import torch


def assert_close_to(got, want, exact):
    """The CPU computes in float32. On a GPU, the bounds are twice what transformers' own bf16 pass is off by."""
    error = (torch.as_tensor(got) - want).abs()
    largest, mean = (2e-3, 2e-4) if exact else (0.25, 0.06)
    assert error.max() < largest and error.mean() < mean, f"largest error {error.max():.4f}, mean {error.mean():.4f}"


def logprobs_of(model, token_ids, count):
    """Those of the last `count` tokens."""
    ids = torch.tensor(token_ids)
    with torch.inference_mode():
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0]


def assert_logprobs_agree(model, token_ids, logprobs, exact):
    """`logprobs` are those of the last of `token_ids`."""
    assert_close_to(logprobs, logprobs_of(model, token_ids, len(logprobs)), exact)
