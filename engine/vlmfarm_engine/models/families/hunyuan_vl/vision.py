"""HunYuan-VL's vision tower in a form that traces to a graph for any picture size."""

from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError


class AnySizeTower(nn.Module):
    """Sees one picture. transformers turns the grid into Python numbers; here sizes come from the input's shape."""

    def __init__(self, tower: Any, added_tenths: int) -> None:
        super().__init__()
        self.added_tenths = added_tenths
        if (mode := tower.config.interpolate_mode) != "bilinear":
            raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, f"interpolate_mode must be 'bilinear', not {mode!r}.")
        self.embeddings = tower.embeddings
        self.layers = tower.layers
        self.patch_merger = tower.patch_merger

    def forward(self, pixel_values: Tensor) -> Tensor:
        """From patches [rows, columns, channels * side * side] to the picture's tokens [tokens, hidden]."""
        rows, columns, _ = pixel_values.shape
        project = self.embeddings.patch_embedding
        patches = project(pixel_values.reshape(-1, project.in_channels, *project.kernel_size)).flatten(1)
        hidden = (patches + self._position_embeddings(rows, columns))[None]
        for layer in self.layers:
            hidden = hidden + _attend(layer.self_attn, layer.layer_norm1(hidden))
            hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
        tokens: Tensor = self.patch_merger(hidden, size=(rows, columns))[0]
        return tokens

    def _position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Bilinear interpolation as four look-ups, so that the table is an embedding and can be compressed."""
        edge = self.embeddings.position_edge
        row, row_weight = (part[:, None, :, None] for part in _neighbours(rows, edge, self.added_tenths))
        column, column_weight = (part[None, :, None, :] for part in _neighbours(columns, edge, self.added_tenths))
        corners: Tensor = self.embeddings.position_embedding(1 + row * edge + column)  # the first is a class token's
        return (corners * (row_weight * column_weight)[..., None]).sum((0, 1)).flatten(0, 1)


def interpolate_as_tencent(embeddings: Any) -> None:
    """Tencent's own code scales the table of positions by (size + 0.1) / edge, and transformers to the size itself."""

    def interpolate(_patches: Tensor, height: int, width: int) -> Tensor:
        edge = embeddings.position_edge
        table = embeddings.position_embedding.weight[1:].float().T.reshape(1, -1, edge, edge)
        factors = [(int(size) + 0.1) / edge for size in (height, width)]
        grid: Tensor = nn.functional.interpolate(table, scale_factor=factors, mode="bilinear")
        return grid.flatten(2).transpose(1, 2)

    embeddings.interpolate_pos_encoding = interpolate


def _neighbours(count: int, edge: int, added_tenths: int) -> tuple[Tensor, Tensor]:
    """The cells on either side of each patch's centre and their weights, [2, count]. bf16 cannot blur integers."""
    tenths = 10 * count + added_tenths * (count != edge)  # PyTorch copies an axis that keeps its size.
    cell = 2 * tenths
    centres = (10 * (2 * torch.arange(count) + 1) * edge - tenths).clamp(min=0)
    before = centres // cell
    weight = (centres - before * cell) / cell
    return torch.stack([before, (before + 1).clamp(max=edge - 1)]), torch.stack([1 - weight, weight])


def _attend(attention: Any, hidden: Tensor) -> Tensor:
    query, key, value = (
        project(hidden).unflatten(2, (attention.num_heads, attention.head_dim)).transpose(1, 2)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    mixed: Tensor = attention.o_proj(
        nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    )
    return mixed
