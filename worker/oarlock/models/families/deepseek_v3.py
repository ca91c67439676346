"""DeepSeek V3 and R1, Kimi K2, and the text model of Kimi K2.5."""

from oarlock.core.settings import Count
from oarlock.models.families.deepseek import Deepseek
from oarlock.models.families.family import LayerCount


class DeepseekV3(Deepseek):
    model_types = ("deepseek_v3", "kimi_k2")
    wrapper_types = ("kimi_k25",)
    architectures = (
        "DeepseekV3ForCausalLM",
        "KimiK2ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
    )

    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: LayerCount = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
