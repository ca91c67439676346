"""The dense text models of Qwen3.5 and its successors."""

from oarlock.models.families.qwen_hybrid import QwenHybrid


class Qwen35(QwenHybrid):
    model_types = ("qwen3_5_text",)
    wrapper_types = ("qwen3_5",)
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
