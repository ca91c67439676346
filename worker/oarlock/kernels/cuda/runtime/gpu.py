"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from oarlock.core.errors import StartupError

_RESERVED_SHARED_BYTES = 1024  # CUDA's own, for each block.


@dataclass(frozen=True, slots=True)
class Gpu:
    capability: tuple[int, int]
    sms: int
    shared_bytes: int  # The most that one block may have.
    hopper: bool  # Use the TMA, and overlap each kernel with the next.

    @classmethod
    def of(cls, device: torch.device) -> Self:
        card: Any = torch.cuda.get_device_properties(device)
        if card.major < 8:
            raise StartupError(f"{card.name} has compute capability {card.major}.{card.minor}; Oarlock needs 8.0")
        # sm_120 has Hopper's instructions, but too little shared memory for two kernels at once.
        hopper = card.major >= 9 and card.shared_memory_per_block_optin > 200_000
        return cls((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin, hopper)

    @property
    def has_wgmma(self) -> bool:
        return self.hopper and self.capability == (9, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def architecture(self) -> str:
        return "sm_{}{}{}".format(*self.capability, "a" if self.has_wgmma else "")

    @property
    def chained_shared_bytes(self) -> int:
        """For each kernel of a decode step. Exactly half an SM puts one block of two neighbours on every SM."""
        return (self.shared_bytes - _RESERVED_SHARED_BYTES) // 2 if self.hopper else self.shared_bytes


H100 = Gpu((9, 0), 132, 232_448, hopper=True)
