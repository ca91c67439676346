"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from oarlock.core.errors import StartupError

_RESERVED_SHARED_BYTES = 1024  # CUDA's own, for each block.
_TWO_KERNELS_SHARED_BYTES = 200_000


@dataclass(frozen=True, slots=True)
class Gpu:
    capability: tuple[int, int]
    sms: int
    shared_bytes: int  # The most that one block may have.
    tma: bool
    dependent_launch: bool  # Each kernel may start before the previous one ends. It changes no result.

    @classmethod
    def of(cls, device: torch.device) -> Self:
        card: Any = torch.cuda.get_device_properties(device)
        if card.major < 8:
            raise StartupError(f"{card.name} has compute capability {card.major}.{card.minor}; Oarlock needs 8.0")
        shared_bytes = card.shared_memory_per_block_optin
        # sm_120 has both, but too little shared memory for two kernels at once.
        both = card.major >= 9 and shared_bytes > _TWO_KERNELS_SHARED_BYTES
        return cls((card.major, card.minor), card.multi_processor_count, shared_bytes, tma=both, dependent_launch=both)

    @property
    def has_wgmma(self) -> bool:
        return self.tma and self.capability == (9, 0)

    @property
    def has_fp8(self) -> bool:
        """torch's FP8 matmul with a scale for each row, which is built for these alone."""
        return self.capability == (8, 9) or self.capability[0] in (9, 10, 12)

    @property
    def has_block_fp8(self) -> bool:
        """The same with a scale for each 128 columns."""
        return self.capability[0] == 9

    @property
    def fits_two_kernels(self) -> bool:
        return self.shared_bytes > _TWO_KERNELS_SHARED_BYTES

    @property
    def defines(self) -> dict[str, int]:
        """The capabilities in csrc/common/ptx.cuh."""
        return {
            "TMA": int(self.tma),
            "DEPENDENT_LAUNCH": int(self.dependent_launch),
            "WGMMA": int(self.has_wgmma),
            "FP8_CONVERSION": int(self.tma),  # The portable kernels round with integer instructions.
        }

    @property
    def architecture(self) -> str:
        return "sm_{}{}{}".format(*self.capability, "a" if self.has_wgmma else "")

    @property
    def chained_shared_bytes(self) -> int:
        """For each kernel of a decode step. Exactly half an SM puts one block of two neighbours on every SM."""
        return (self.shared_bytes - _RESERVED_SHARED_BYTES) // 2 if self.fits_two_kernels else self.shared_bytes


H100 = Gpu((9, 0), 132, 232_448, tma=True, dependent_launch=True)
