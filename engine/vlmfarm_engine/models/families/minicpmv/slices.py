"""How MiniCPM-V cuts a picture up: an overview, and for a large picture a grid of slices.

Sizes are rounded as GenAI rounds them when it serves the bundle: in float32, and halves up. The published processor
rounds halves to even, which now and then gives a view one row or column of patches fewer.
"""

import math
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor


class Slicer(BaseModel):
    """The fields of preprocessor_config.json, with the values that the published processor gives to absent ones."""

    max_slice_nums: PositiveInt = 9
    scale_resolution: PositiveInt = 448
    patch_size: PositiveInt = 14
    norm_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    norm_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    image_size: PositiveInt = 980
    """The tower's. GenAI reads it from this file to place the patches."""

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump()

    def cut(self, picture: Image) -> tuple[Tensor, list[list[Tensor]]]:
        """The overview and the rows of slices, each normalised, [3, height, width]."""
        overview = self._pixels(picture, self._fit(*picture.size))
        columns, rows = self.grid(*picture.size)
        if columns * rows == 1:
            return overview, []
        width, height = self._fit(_parts(picture.width, columns), _parts(picture.height, rows))
        whole = self._pixels(picture, (width * columns, height * rows))
        return overview, [list(row.split(width, dim=2)) for row in whole.split(height, dim=1)]

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows that are nearest to the picture's shape, among those with about the right area."""
        wanted = min(math.ceil(width * height / self.scale_resolution**2), self.max_slice_nums)
        if wanted <= 1:
            return 1, 1
        counts = range(max(wanted - 1, 2), min(wanted + 1, self.max_slice_nums) + 1)
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """The same shape in whole patches, with the area that the tower was trained on."""
        aspect = np.float32(width) / height
        height = int(self.scale_resolution / np.sqrt(aspect))
        width = int(height * aspect)
        return _parts(width, self.patch_size) * self.patch_size, _parts(height, self.patch_size) * self.patch_size

    def _pixels(self, picture: Image, size: tuple[int, int]) -> Tensor:
        pixels = torch.from_numpy(np.array(picture.resize(size, Resampling.BICUBIC))) / 255
        return ((pixels - torch.tensor(self.norm_mean)) / torch.tensor(self.norm_std)).permute(2, 0, 1)


def _parts(length: int, divisor: int) -> int:
    return max((2 * length + divisor) // (2 * divisor), 1)
