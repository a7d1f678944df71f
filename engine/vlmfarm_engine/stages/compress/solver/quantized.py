"""A matrix of integers with its scales, and the grid that it lies on."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int | None
    """How many weights of a row share a scale. None is the whole row."""
    symmetric: bool

    @property
    def top(self) -> int:
        """The largest code."""
        return (1 << self.bits) - 1

    @property
    def is_signed(self) -> bool:
        """OpenVINO has no signed type of fewer than 4 bits."""
        return self.symmetric and self.bits >= 4

    @property
    def precision(self) -> str:
        return f"int{self.bits}_{'sym' if self.symmetric else 'asym'}"

    def size(self, rows: int, columns: int) -> float:
        """Bytes, with float16 scales."""
        groups = columns // (self.group_size or columns)
        return rows * (columns * self.bits + groups * (16 + (0 if self.symmetric else self.bits))) / 8


@dataclass(frozen=True)
class Quantized:
    """Stands for the weight `(codes - zero_points) * scales / input_scales`."""

    packed: Tensor
    """uint8: the codes as `pack_codes` stores them."""
    scales: Tensor
    """float32 [rows, groups]."""
    zero_points: Tensor
    """uint8 [rows, groups]. On a symmetric grid, the middle code."""
    input_scales: Tensor
    """float32 [columns]. The graph divides the layer's input by these."""
    output_scales: Tensor
    """float32 [rows]. The graph divides the layer's output by these, for the layer that reads it."""
    row_losses: Tensor
    """float32 [rows]: the mean squared error of each output on the calibration data."""
    energy: Tensor
    """The mean square of an output on the calibration data."""

    @property
    def error(self) -> float:
        return float(self.row_losses.mean() / self.energy.clamp_min(torch.finfo().tiny))

    def dequantized(self, grid: Grid) -> Tensor:
        codes = unpack_codes(self.packed, grid).view(*self.scales.shape, -1).float()
        weight = codes.sub_(self.zero_points[..., None]).mul_(self.scales[..., None]).flatten(1)
        return weight.div_(self.input_scales)


def pack_codes(codes: Tensor, grid: Grid) -> Tensor:
    """As OpenVINO stores u4, i4, u8 and i8, with the first of two codes in the low half. Narrower codes are u4."""
    flat = codes.flatten() ^ _sign_bit(grid)
    if grid.bits == 8:
        return flat
    flat = torch.nn.functional.pad(flat, (0, len(flat) % 2))
    return flat[0::2] | flat[1::2] << 4


def unpack_codes(packed: Tensor, grid: Grid) -> Tensor:
    flat = packed if grid.bits == 8 else torch.stack([packed & 15, packed >> 4], dim=1).flatten()
    return flat ^ _sign_bit(grid)


def _sign_bit(grid: Grid) -> int:
    return 1 << (grid.bits - 1) if grid.is_signed else 0
