import pytest
import torch
from torch.nn.functional import silu

from tests.support.checkpoints import checkpoint
from tests.support.jobs import run_job
from vlmfarm_engine.stages.compress.experts import RoutedTokens, solve_experts
from vlmfarm_engine.stages.compress.head import round_rows
from vlmfarm_engine.stages.compress.solver.quantized import Grid

GRID = Grid(4, 32, False)


def outputs(weights, inputs):
    return (silu(inputs @ weights["gate_proj"].mT) * (inputs @ weights["up_proj"].mT)) @ weights["down_proj"].mT


@pytest.mark.parametrize("seed", range(2))
def test_experts_that_many_few_and_no_tokens_reach_all_beat_plain_rounding(seed):
    torch.manual_seed(seed)
    inputs, unseen = torch.randn(2, 1500, 64) @ (torch.randn(64, 64) * torch.arange(1, 65)[:, None] ** -0.8)
    weights = {name: torch.randn(3, 64, 64) / 8 for name in ("gate_proj", "up_proj", "down_proj")}
    chosen = (torch.arange(1500) < 3).long()[:, None]
    tokens = RoutedTokens(inputs, inputs, torch.ones(1500), torch.arange(1500) >= 1200, chosen, torch.ones(1500, 1))

    solved = solve_experts(tokens, weights, silu, dict.fromkeys(weights, GRID), beams=1)

    def errors(quantized):
        rounded = {name: own.dequantized(GRID).view(3, 64, 64) for name, own in quantized.items()}
        return (outputs(rounded, unseen) - outputs(weights, unseen)).square().sum((1, 2))

    plain = {name: round_rows(own.reshape(-1, 32), torch.ones(32), GRID) for name, own in weights.items()}
    assert (errors(solved) < 0.5 * errors(plain)).all()
    assert all((own.input_scales == 1).all() for own in solved.values())


def test_a_ratio_ranks_experts_and_the_manifest_says_which_steps_were_skipped(tmp_path):
    _, manifest = run_job(tmp_path, checkpoint("qwen3_5_moe"), ratio=0.5, method="fast")
    layers = {layer.name.removeprefix("layers.0."): layer for layer in manifest.layers}

    assert {layer.precision for layer in layers.values()} == {"int4_asym", "int8_asym"}
    assert layers["mlp.experts.up_proj"].skipped == ["channel_scales"]
    assert layers["linear_attn.out_proj"].skipped == ["scale_folding"]
    assert layers["mlp.shared_expert.down_proj"].skipped == ["residual_fit"]
    assert layers["layers.1.self_attn.o_proj"].skipped == []
    assert (layers["mlp.gate"].precision, layers["mlp.gate"].method) == ("int8_asym", "rounding")
