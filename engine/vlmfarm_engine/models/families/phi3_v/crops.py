"""Cuts a picture into square crops, and puts their features together again as rows of tokens."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

SIDE = 336


@dataclass(frozen=True)
class Cropper:
    num_crops: int
    image_mean: list[float]
    image_std: list[float]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def cut(self, picture: Image.Image) -> tuple[Tensor, tuple[int, int]]:
        """An overview and then the crops, [views, 3, side, side], with the rows and columns of their grid."""
        ratio = max(picture.size) / min(picture.size)
        along = max(
            count for count in range(1, self.num_crops + 1) if count * math.ceil(count / ratio) <= self.num_crops
        )
        size = along * SIDE, int(along * SIDE / ratio)
        width, height = size if picture.width >= picture.height else size[::-1]
        rows, columns = math.ceil(height / SIDE), math.ceil(width / SIDE)
        padded = Image.new("RGB", (columns * SIDE, rows * SIDE), "white")
        corner = (padded.width - width) // 2, (padded.height - height) // 2
        padded.paste(picture.resize((width, height), Image.Resampling.BILINEAR), corner)
        pixels = normalize(to_tensor(padded), self.image_mean, self.image_std)
        crops = pixels.view(3, rows, SIDE, columns, SIDE).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return torch.cat([nn.functional.interpolate(pixels[None], (SIDE, SIDE), mode="bicubic"), crops]), (
            rows,
            columns,
        )


def token_count(grid: tuple[int, int], patches: int) -> int:
    """`patches` is their number along a crop's side."""
    side = patches // 2
    return grid[0] * side * (grid[1] * side + 1) + 1 + side * (side + 1)


def joined(views: Tensor, grid: tuple[int, int], newline: Tensor, separator: Tensor) -> Tensor:
    """From [views, patches, width] to [tokens, 4 * width]: the crops, a separator, and the overview."""
    return torch.cat([_as_rows(views[1:], *grid, newline), separator.view(1, -1), _as_rows(views[:1], 1, 1, newline)])


def _as_rows(crops: Tensor, rows: int, columns: int, newline: Tensor) -> Tensor:
    """Each square of four patches becomes a token, and each row of tokens ends in `newline`."""
    side = math.isqrt(crops.shape[1]) // 2
    merged = crops.reshape(rows, columns, side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
    lines = merged.reshape(rows * side, columns * side, -1)
    return torch.cat([lines, newline.view(1, 1, -1).expand(len(lines), 1, -1)], dim=1).flatten(0, 1)
