"""MiniCPM-V's tower and resampler. Their arguments are the graph inputs that GenAI and optimum-intel feed."""

from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.models.families.base.assembled import SiglipTower
from vlmfarm_engine.models.families.base.weights import refuse_tensors

HEAD_WIDTH = 128
MASKED = torch.finfo(torch.float16).min  # float32's minimum would be -inf in bf16


class NavitTower(SiglipTower):
    def __init__(self, config: Any, layers: int) -> None:
        super().__init__(config, layers)
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, pixel_values: Tensor, patch_attention_mask: Tensor, position_ids: Tensor) -> Tensor:
        """The mask, [views, 1, patches], is 0 at padding."""
        hidden = self.encode(pixel_values, position_ids, _bias(patch_attention_mask == 0))
        normed: Tensor = self.post_layernorm(hidden)
        return normed


class Resampler(nn.Module):
    """Learnt queries attend to a view's patches, so that every view gives the same number of tokens."""

    def __init__(self, queries: int, vision_width: int, width: int) -> None:
        super().__init__()
        self.heads = max(width // HEAD_WIDTH, 1)
        self.query = nn.Parameter(torch.empty(queries, width))
        self.kv_proj = nn.Identity() if vision_width == width else nn.Linear(vision_width, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})
        self.proj = nn.Linear(width, width, bias=False)

    @staticmethod
    def as_linear_layers(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """The checkpoint's bare matrices as linear layers, which keep their stored type and can be compressed."""
        tensors = dict(tensors)
        layers: dict[str, Tensor] = {}
        try:
            for kind in ("weight", "bias"):
                thirds = tensors.pop(f"{prefix}attn.in_proj_{kind}").tensor_split(3)
                layers |= {f"{prefix}attn.{name}_proj.{kind}": third for name, third in zip("qkv", thirds, strict=True)}
            layers[f"{prefix}proj.weight"] = tensors.pop(f"{prefix}proj").t().contiguous()
        except KeyError as error:
            refuse_tensors("lacks tensors", error.args)
        refuse_tensors("has tensors that the model does not use", layers.keys() & tensors.keys())
        return tensors | layers

    def forward(self, image_feature: Tensor, pos_embed: Tensor, key_padding_mask: Tensor) -> Tensor:
        """`pos_embed` is [patches, views, width]. The mask marks padding: GenAI with 1, optimum-intel with -inf."""
        patches = self.ln_kv(self.kv_proj(image_feature))
        queries = self.ln_q(self.query.expand(patches.shape[0], -1, -1))
        sources = {"q_proj": queries, "k_proj": patches + pos_embed.transpose(0, 1), "v_proj": patches}
        query, key, value = (
            self.attn[name](source).unflatten(2, (self.heads, -1)).transpose(1, 2) for name, source in sources.items()
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, _bias(key_padding_mask != 0))
        tokens: Tensor = self.proj(self.ln_post(self.attn["out_proj"](mixed.transpose(1, 2).flatten(2))))
        return tokens


def patch_positions(rows: int, columns: int, edge: int) -> Tensor:
    """The cell of the learnt `edge` by `edge` grid that each patch begins in.

    In integers, to agree with GenAI. In the published code's floats, a patch on a cell's border may go either way.
    """
    return ((torch.arange(rows) * edge // rows)[:, None] * edge + torch.arange(columns) * edge // columns).flatten()


def sincos_positions(rows: int, columns: int, width: int) -> Tensor:
    """[rows * columns, width]: the sines and cosines of each patch's column, then those of its row."""
    angles = torch.arange(max(rows, columns))[:, None] / 10000 ** (torch.arange(width // 4) / (width // 4))
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([waves[:columns].repeat(rows, 1), waves[:rows].repeat_interleave(columns, dim=0)], dim=1)


def _bias(is_padding: Tensor) -> Tensor:
    return is_padding.flatten(1)[:, None, None].float() * MASKED
