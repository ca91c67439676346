"""Prints each decode copy's error on a chat model: python -m scripts.measure_decode_copies [MODEL]."""

import sys
from typing import get_args

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from oarlock.core.settings import DecodeCopy
from oarlock.weights.formats.decode_copies import make_copy

REPLY_TOKENS = 128
PROMPTS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 3 hours. How far does it go in 5 hours? Show your steps.",
    "Tell a story about a lighthouse keeper.",
    "How do I bake bread without an oven?",
    "Summarise the causes of the French Revolution.",
    "Write an email that asks a landlord to mend a boiler.",
    "What is the difference between a process and a thread?",
    "Plan a weekend in Lisbon.",
    "Write a poem about rowing at dawn.",
    "How do vaccines work?",
    "Write a SQL query that finds each customer's latest order, and explain it.",
    "What should a beginner know about compound interest?",
    "Describe the rules of chess.",
    "Give five tips for learning a language.",
    "Prove that there are infinitely many primes.",
]


def sample_replies(model, tokenizer):
    """The batch of whole conversations, and which of its positions predict a token of a reply."""
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS)
    in_reply = (ids[:, prompts.input_ids.shape[1] :] == tokenizer.eos_token_id).cumsum(1) == 0
    batch = {"input_ids": ids, "attention_mask": torch.cat([prompts.attention_mask, in_reply], dim=1)}
    return batch, torch.cat([torch.zeros_like(prompts.input_ids), in_reply], dim=1).roll(-1, 1).bool()


def compare(exact_logits, logits):
    exact, logprobs = exact_logits.log_softmax(-1), logits.log_softmax(-1)
    divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
    return f"{divergence:.2g} | {(exact.argmax(-1) == logprobs.argmax(-1)).float().mean():.1%}"


@torch.inference_mode()
def main(name="HuggingFaceTB/SmolLM2-360M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch, scored = sample_replies(model, AutoTokenizer.from_pretrained(name, padding_side="left"))
    head = model.lm_head.weight
    exact_logits = model.model(**batch).last_hidden_state[scored] @ head.T
    projections = {module: module.weight.data for key, module in model.named_modules() if key.endswith("_proj")}
    print(f"{len(exact_logits)} tokens\n| Copy | Weight error | KL | Top-1 | KL, exact head | Top-1, exact head |")
    for kind in get_args(DecodeCopy):
        for module, exact in projections.items():
            module.weight.data = make_copy(exact.bfloat16(), kind).dequantize(torch.float32)
        error = sum((module.weight - exact).square().sum() for module, exact in projections.items())
        size = sum(exact.square().sum() for exact in projections.values())
        hidden = model.model(**batch).last_hidden_state[scored]
        heads = (make_copy(head.bfloat16(), kind).dequantize(torch.float32), head)
        columns = " | ".join(compare(exact_logits, hidden @ each.T) for each in heads)
        print(f"| {kind} | {(error / size).sqrt():.2%} | {columns} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
