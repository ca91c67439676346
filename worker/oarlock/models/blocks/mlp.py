"""The gated MLP."""

from dataclasses import KW_ONLY, dataclass

from oarlock.models.blocks.block import Activation, BlockSpec
from oarlock.models.sharding import Shard, check_width
from oarlock.models.tensors import Linears, LinearSpec, fusable


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    intermediate: int
    activation: Activation = "silu"
    _: KW_ONLY
    module: str = "mlp"
    norm: str | None = "post_attention_layernorm"
    bias: bool = False

    def linears(self, hidden: int, shard: Shard) -> Linears:
        module, width, ours = self.module, self.intermediate, shard.width(self.intermediate)
        gate = LinearSpec(f"{module}.gate_proj", width, hidden, rows=ours, bias=self.bias, input_id=2)
        up = LinearSpec(f"{module}.up_proj", width, hidden, rows=ours, bias=self.bias, input_id=2)
        down = LinearSpec(f"{module}.down_proj", hidden, width, columns=ours, bias=self.bias, input_id=3)
        return fusable(f"{module}.gate_up_proj", gate=gate, up=up) | {"down": down}

    def check_ranks(self, ranks: int) -> None:
        check_width(self.intermediate, ranks)
