"""Which adapter each slot of the device's adapter pool holds."""

from collections.abc import Collection

from oarlock.core.plan import AdapterLoad, StepPlan


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._slot_of: dict[int, int] = {}  # By adapter, least recently admitted first.

    def has_room(self, adapter: int, in_use: Collection[int]) -> bool:
        return adapter in in_use or len(in_use) < self._count

    def claim(self, adapter: int, in_use: Collection[int], plan: StepPlan) -> int:
        """The adapter's slot. If it has none, the plan loads it over one that is not in use."""
        slot_of = self._slot_of
        slot = slot_of.pop(adapter, None)
        if slot is None:
            full = len(slot_of) == self._count
            slot = slot_of.pop(next(old for old in slot_of if old not in in_use)) if full else len(slot_of)
            plan.adapter_loads.append(AdapterLoad(slot, adapter))
        slot_of[adapter] = slot
        return slot
