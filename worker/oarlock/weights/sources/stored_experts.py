"""Finds routed experts in a checkpoint, which has a module for each or stacks them, and reads a rank's part."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from oarlock.models.tensors import LinearSpec, StackSpec
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.formats.stacks import Biased, ExpertRun
from oarlock.weights.formats.weight import Weight
from oarlock.weights.sources.joined import read_joined
from oarlock.weights.sources.tensors import FLOATS, Tensors

# A layer's index, the module of its experts, one expert's index unless they are stacked, a projection, and a tensor.
_EXPERT_TENSOR = re.compile(
    r".*?(?:layers|blocks)\.(\d+)\.(?:\w+\.)?(?:experts(?:\.switch_glu)?|switch_mlp)\.(?:(\d+)\.)?"
    r"(gate_up_proj|gate_proj|up_proj|down_proj|w[123])(?:[._](.+))?"
)
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_LEAVES = {None: "weight", "scale_inv": "weight_scale_inv"}  # Of a stack that is a parameter, and not a module.
_FUSED = "gate_up_proj"
_READERS = 4  # Copies release the interpreter, so one thread's page faults overlap with another's checks.

_Modules = dict[str, tuple[str, dict[str, str]]]  # By projection: its module, and its tensors' stored names by ours.


class StoredExperts:
    def __init__(self, tensors: Tensors, body: str, read: Callable[[Tensors, Part], Weight]) -> None:
        """`body` is the prefix of the model's layers."""
        self._tensors, self._read = tensors, read
        self._found: dict[tuple[int, int | None], _Modules] = defaultdict(dict)
        for name in tensors.unread:
            if name.startswith(body) and (match := _EXPERT_TENSOR.fullmatch(name)):
                layer, expert, projection, leaf = match.groups()
                modules, module = self._found[int(layer), int(expert) if expert else None], name[: match.end(3)]
                _, names = modules.setdefault(_PROJECTIONS.get(projection, projection), (module, {}))
                names[f"{module}.{_LEAVES.get(leaf, leaf)}"] = name

    def read(self, stack: StackSpec, layer: int) -> list[ExpertRun]:
        for index in set(range(stack.count)).difference(stack.held):  # Another rank checks those.
            self._tensors.skip(*_stored_names(self._found[layer, index]))
        if self._tensors.device.type == "meta":
            return self._plan(stack, layer)
        with ThreadPoolExecutor(_READERS) as pool:
            return self._joined(stack, layer, pool) or list(pool.map(partial(self._expert, stack, layer), stack.held))

    def _joined(self, stack: StackSpec, layer: int, pool: ThreadPoolExecutor) -> list[ExpertRun]:
        """All as one run, or nothing if their modules cannot be joined."""
        experts, linears = [self._found[layer, index] for index in stack.held], stack.linears().values()
        if stack.bias or any(each.keys() != {linear.name for linear in linears} for each in experts):
            return []

        def join(linear: LinearSpec, last: Biased) -> Weight | None:
            modules = [(module, list(names.values())) for module, names in (each[linear.name] for each in experts)]
            return read_joined(self._tensors, modules, linear, self._read, last.weight)

        weights = [each for each in pool.map(join, linears, self._expert(stack, layer, stack.held[-1])) if each]
        return [ExpertRun(*map(Biased, weights))] if len(weights) == len(linears) else []

    def _plan(self, stack: StackSpec, layer: int) -> list[ExpertRun]:
        """Without values, one expert stands for all that have the same headers."""
        runs: list[ExpertRun] = []
        alike: dict[Hashable, ExpertRun] = {}
        for index in stack.held:
            names = sorted(_stored_names(self._found[layer, index]))
            key = tuple((name.rpartition(f".{index}.")[2], self._tensors.header(name)) for name in names)
            if key in alike:
                self._tensors.skip(*names)
            else:
                alike[key] = self._expert(stack, layer, index)
            runs.append(alike[key])
        return runs

    def _expert(self, stack: StackSpec, layer: int, index: int) -> ExpertRun:
        if not (stacked := self._found[layer, None]):
            return self._projections(self._tensors, self._found[layer, index], stack, f"{stack.module}.{index}")
        names = {name: stored for _, own in stacked.values() for name, stored in own.items()}
        for stored in names.values():
            if self._tensors.shape(stored)[:1] != (stack.count,):
                raise self._tensors.error(stored, f"does not have the {stack.count} experts in its first dimension")
        parts = {name: (stored, self._tensors.mapped(stored)[index]) for name, stored in names.items()}
        if self._is_input_first(stacked, stack):
            parts = {name: (stored, values.t()) for name, (stored, values) in parts.items()}
        tensors = self._tensors.derived(parts)
        run = self._projections(tensors, stacked, stack, stack.module)
        self._tensors.skip(*(stored for name, stored in names.items() if name not in tensors.unread))
        return run

    def _is_input_first(self, stacked: _Modules, stack: StackSpec) -> bool:
        """One of the two may be square, but never both."""
        shapes = {_FUSED: (stack.hidden, 2 * stack.width), "down_proj": (stack.width, stack.hidden)}
        return all(
            name in stacked and stacked[name][0] in self._tensors and self._tensors.shape(stacked[name][0])[1:] == shape
            for name, shape in shapes.items()
        )

    def _projections(self, tensors: Tensors, modules: _Modules, stack: StackSpec, usual: str) -> ExpertRun:
        def read(linear: LinearSpec, name: str, rows: range) -> Biased:
            module = modules[name][0] if name in modules else f"{usual}.{name}"  # For an error to quote.
            outputs = linear.outputs * (2 if name == _FUSED else 1)
            weight = self._read(tensors, Part(module, (outputs, linear.inputs), rows, linear.part[1]))
            if not linear.bias:
                return Biased(weight)
            return Biased(weight, tensors.read(f"{module}.bias", FLOATS, (outputs,), rows).to(tensors.dtype))

        gate, up, down = stack.linears().values()
        ours, last = stack.part, read(down, down.name, down.part[0])
        if _FUSED not in modules:
            return ExpertRun(read(gate, gate.name, ours), read(up, up.name, ours), last)
        if not stack.interleaved:
            second = range(stack.width + ours.start, stack.width + ours.stop)
            return ExpertRun(read(gate, _FUSED, ours), read(up, _FUSED, second), last)
        both = read(gate, _FUSED, range(2 * ours.start, 2 * ours.stop))
        return ExpertRun(_every_other_row(both, 0), _every_other_row(both, 1), last)


def _stored_names(modules: _Modules) -> list[str]:
    return [name for _, names in modules.values() for name in names.values()]


def _every_other_row(both: Biased, first: int) -> Biased:
    return Biased(both.weight.map_rows(lambda rows: rows[first::2]), None if both.bias is None else both.bias[first::2])
