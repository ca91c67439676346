"""What the families with DeepSeek's latent attention share. The defaults are those of V3."""

import math

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.families.deepseek_moe import DeepseekMoe
from oarlock.models.rope import rope_spec
from oarlock.models.spec import LayerSpec


class Deepseek(DeepseekMoe):
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False

    def layer(self, index: int, where: str) -> LayerSpec:
        return self.latent_attention(where), self.experts(index, where) or self.mlp(index, where)

    def latent_attention(self, where: str) -> LatentAttentionSpec:
        if self.qk_rope_head_dim > 4096:
            raise CheckpointError(f"{where}: qk_rope_head_dim {self.qk_rope_head_dim} must be at most 4096")
        rope, scale = self._rope("full_attention", where), (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope.rope_type != "default" and rope.mscale_all_dim:  # YaRN then scales the elements that do not turn too.
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.stretch, 1))) ** 2
        return LatentAttentionSpec(
            self.num_attention_heads,
            self.q_lora_rank,
            self.kv_lora_rank,
            self.qk_nope_head_dim,
            self.v_head_dim,
            scale,
            rope_spec(rope, self.qk_rope_head_dim, where),
            interleaved=bool(self.rope_interleave),
            bias=self.attention_bias,
        )
