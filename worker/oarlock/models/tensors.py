"""How a spec lists its tensors: the name and shape of each, and the part of it that one rank holds."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class StoredModule:
    name: str
    first_row: int = 0
    fused_rows: int | None = None  # The rows of the stored module, where it stacks several projections.

    def rows(self, part: range) -> range:
        return range(self.first_row + part.start, self.first_row + part.stop)


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """A module with a weight of [outputs, inputs]. A rank holds all of its rows and columns, unless they are given."""

    name: str
    outputs: int
    inputs: int
    rows: range | None = None
    columns: range | None = None
    bias: bool = False
    adaptable: bool = True  # LoRA may apply to it.
    quantized: bool = True  # Quantizers usually narrow it, and so do random weights.
    input_id: int = 0  # Sibling modules with the same id read the same input, and so share an act-order.
    fused: StoredModule | None = None  # Where else a checkpoint may keep it.

    def under(self, prefix: str) -> "LinearSpec":
        fused = self.fused and replace(self.fused, name=prefix + self.fused.name)
        return replace(self, name=prefix + self.name, fused=fused)


@dataclass(frozen=True, slots=True)
class VectorSpec:
    """A small tensor of [length, *shape], of which a rank holds `part` of the first dimension, or all."""

    name: str  # Of the tensor, and not of its module.
    length: int
    part: range | None = None
    shape: tuple[int, ...] = ()  # A convolution's weight has more dimensions.
    float32: bool = False  # It is never rounded to the model's 16 bits.
    mean: float | None = None  # Of random values: by default 0 for a bias, and else what makes a gain of 1.
    deviation: float = 0.1


# A spec's tensors, by the role under which its layer asks for each.
Linears = dict[str, LinearSpec]
Vectors = dict[str, VectorSpec]


def norm_weight(module: str, length: int) -> VectorSpec:
    return VectorSpec(f"{module}.weight", length)


def fusable(name: str, **members: LinearSpec) -> Linears:
    """Modules that a checkpoint may also stack, in this order, into one called `name`."""
    total, first_row, linears = sum(member.outputs for member in members.values()), 0, {}
    for role, member in members.items():
        linears[role] = replace(member, fused=StoredModule(name, first_row, total))
        first_row += member.outputs
    return linears
