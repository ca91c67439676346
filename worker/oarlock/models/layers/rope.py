"""RoPE's table of cosines and sines."""

import torch
from torch import Tensor

from oarlock.models.rope import RopeSpec


def rope_angles(rope: RopeSpec, positions: int, device: torch.device) -> Tensor:
    """A row for each position, then again for any long frequencies. Angles are float32, as they were in training."""
    kinds = [rope.frequencies] if rope.long_frequencies is None else [rope.frequencies, rope.long_frequencies]
    frequencies = torch.tensor(kinds, device=device)[:, None]
    angles = (torch.arange(positions, device=device)[:, None] * frequencies).flatten(0, 1)
    table = torch.tensor([1.0, 0.0], device=device).repeat(len(angles), rope.pairing_dim // 2, 1)
    table[:, : angles.shape[1]] = torch.stack((angles.cos(), angles.sin()), dim=-1) * rope.magnitude
    return table
