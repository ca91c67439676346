"""A real checkpoint, of one layer, that says what a test wants in any family's syntax."""

import json
import re
from collections import Counter, defaultdict
from itertools import pairwise

import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

from tests.serving.toy import write_toy
from tests.support import syntaxes

_HIDDEN, _HEAD = 1024, 64  # A one-hot vector leaves the norm as 32 times itself.
_LOGIT, _MARGIN, _PENALTY = 250, 2, 16


def write_scripted(folder, name, reply, after_results=None):
    """`reply` and `after_results` are from `syntaxes.reply`. The second follows a tool's result.

    Its layer adds nothing, so its logits depend only on the last token. Text between markers is one token. Where a
    token has several successors, the default frequency penalty moves on from one to the next.
    """
    family, scripts = syntaxes.FAMILIES[name], {":": reply} | ({"=": after_results} if after_results else {})
    if family.opens_thinking or name == "gpt-oss":
        assert not after_results, "this family's prompts all end alike"
        scripts = {family.thinks[0] if family.opens_thinking else "t": reply}
    markers = [syntaxes.END, *family.tokens.split(), *family.special.split()]
    split = re.compile(f"({'|'.join(map(re.escape, markers))})").split
    runs = [[last, *filter(None, split(text))] for last, text in scripts.items()]
    words = [word for run in runs for word in run if word not in markers]
    tokenizer, to_pieces = syntaxes.tokenizer(name, words), pre_tokenizers.ByteLevel(False, use_regex=False)

    def token_id(word):
        return tokenizer.token_to_id(word if word in markers else to_pieces.pre_tokenize_str(word)[0][0])

    head = torch.zeros(_HIDDEN, _HIDDEN)
    head[token_id(syntaxes.END)] = 1  # Off the script, it stops as soon as it may.
    for (last, following), logit in _logits(runs).items():
        head[token_id(following), token_id(last)] = logit
    shapes = {"q_proj": (2 * _HEAD, _HIDDEN), "k_proj": (_HEAD, _HIDDEN), "v_proj": (_HEAD, _HIDDEN)}
    shapes = {f"self_attn.{key}": shape for key, shape in (shapes | {"o_proj": (_HIDDEN, 2 * _HEAD)}).items()}
    shapes |= {"mlp.gate_proj": (128, _HIDDEN), "mlp.up_proj": (128, _HIDDEN), "mlp.down_proj": (_HIDDEN, 128)}
    shapes |= {"input_layernorm": (_HIDDEN,), "post_attention_layernorm": (_HIDDEN,)}
    tensors = {f"model.layers.0.{key}": torch.zeros(shape) for key, shape in shapes.items()}
    tensors |= {"model.embed_tokens": torch.eye(_HIDDEN), "model.norm": torch.ones(_HIDDEN), "lm_head": head / 32}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({f"{key}.weight": value.bfloat16() for key, value in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": _HIDDEN, "hidden_size": _HIDDEN,
        "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": _HEAD, "max_position_embeddings": 8192, "rms_norm_eps": 1e-9, "dtype": "bfloat16",
        "tie_word_embeddings": False, "eos_token_id": token_id(syntaxes.END),
    }  # fmt: skip
    generation = json.dumps({"do_sample": False, "frequency_penalty": _PENALTY})
    files = syntaxes.files(name, words) | {"config.json": config, "generation_config.json": generation}
    files["tokenizer_config.json"]["tokenizer_class"] = "TokenizersBackend"
    return write_toy(folder, files)


def _logits(runs):
    """By pair of tokens. Lowers each rival until, with the penalty, it loses wherever it should."""
    logits, rivals = {pair: _LOGIT for run in runs for pair in pairwise(run)}, defaultdict(set)
    for last, following in logits:
        rivals[last].add(following)
    for _ in range(len(logits) + 1):
        before = dict(logits)
        for run in runs:
            said = Counter()
            for last, following in pairwise(run):
                best = logits[last, following] - _PENALTY * said[following]
                for rival in rivals[last] - {following}:
                    logits[last, rival] = min(logits[last, rival], best - _MARGIN + _PENALTY * said[rival])
                said[following] += 1
        if logits == before:
            return logits
    raise ValueError("no such model can say this; vary the text around its repeated markers")
