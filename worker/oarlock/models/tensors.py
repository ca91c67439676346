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
    router: bool = False  # Rounding it would change choices, so it keeps a stored float32 and gets no smaller copy.
    input_id: int = 0  # Sibling modules with the same id read the same input, and so share an act-order.
    fused: StoredModule | None = None  # Where else a checkpoint may keep it.

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def part(self) -> tuple[range, range]:
        """The rank's rows and columns."""
        rows = range(self.outputs) if self.rows is None else self.rows
        return rows, range(self.inputs) if self.columns is None else self.columns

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


@dataclass(frozen=True, slots=True)
class StackSpec:
    """The gated MLPs of one layer's routed experts. A rank holds `part` of the width of each one that is `held`."""

    module: str
    count: int
    hidden: int
    width: int
    held: range
    part: range
    bias: bool = False
    interleaved: bool = False  # Where a checkpoint fuses gate and up, their rows alternate.

    def under(self, prefix: str) -> "StackSpec":
        return replace(self, module=prefix + self.module)

    def linears(self) -> "Linears":
        """Those of one expert, by their names within it."""
        gate = LinearSpec("gate_proj", self.width, self.hidden, rows=self.part, bias=self.bias)
        down = LinearSpec("down_proj", self.hidden, self.width, columns=self.part, bias=self.bias, input_id=1)
        return {"gate": gate, "up": replace(gate, name="up_proj"), "down": down}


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
