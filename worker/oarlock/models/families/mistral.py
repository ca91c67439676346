"""Mistral and Ministral."""

from oarlock.core.settings import Count
from oarlock.models.families.family import Family


class Mistral(Family):
    """With layer_types, transformers calls it Ministral."""

    model_types = ("mistral", "ministral")
    architectures = ("MistralForCausalLM", "MinistralForCausalLM")

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def window(self) -> int | None:
        return self.sliding_window
