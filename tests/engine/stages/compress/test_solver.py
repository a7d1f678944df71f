import pytest
import torch

from vlmfarm_engine.models.matmul import bf16_matmuls, linear, matmul
from vlmfarm_engine.stages.compress.head import round_head
from vlmfarm_engine.stages.compress.solver.moments import Moments, TokenBatch
from vlmfarm_engine.stages.compress.solver.problem import LayerProblem, regularize
from vlmfarm_engine.stages.compress.solver.quantized import Grid, pack_codes, unpack_codes
from vlmfarm_engine.stages.compress.solver.rounding import round_with_feedback

GRIDS = [Grid(4, 32, False), Grid(4, 16, True), Grid(4, None, False), Grid(8, None, False), Grid(8, None, True)]
NARROW = [Grid(3, 32, False), Grid(3, 64, True), Grid(2, 32, False), Grid(2, 16, True)]
INT4 = GRIDS[0]


def layer(seed, tokens=3000, width=128, rows=70):
    """Weights, and two draws of correlated inputs."""
    torch.manual_seed(seed)
    mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.8
    return torch.randn(rows, width) * 0.05, torch.randn(tokens, width) @ mixing, torch.randn(2000, width) @ mixing


def evenly(inputs, targets):
    return TokenBatch(inputs, targets, torch.ones(len(inputs)))


def problem(weight, inputs, targets, grid, source_rows=None, beams=1):
    """The last quarter of the tokens is held out."""
    cut = -max(1, len(inputs) // 4)
    moments, held_out = Moments(inputs.shape[1], targets.shape[1]), evenly(inputs[cut:], targets[cut:])
    moments.accumulate(evenly(inputs[:cut], targets[:cut]))
    regularization = regularize(moments, [held_out], [weight], [grid], source_rows, source_rows is not None)
    moments.accumulate(held_out)
    return LayerProblem(moments, [weight], regularization, source_rows, beams)


def solve(weight, inputs, grid=INT4, float_inputs=None, beams=1):
    drift = torch.zeros_like(inputs) if float_inputs is None else float_inputs - inputs
    return problem(weight, inputs, drift, grid, beams=beams).solve_input_projections([weight], [grid])[0]


def rounded(weight, grid):
    groups = weight.view(len(weight), -1, grid.group_size or weight.shape[1])
    least, most = groups.aminmax(dim=-1, keepdim=True)
    if grid.symmetric:
        most = torch.maximum(most, -least)
        least = -most
    step = (most - least) / grid.top
    return (((groups - least) / step).round() * step + least).view_as(weight)


def error(weight, other, inputs):
    return float((inputs @ (weight - other).T).square().sum() / (inputs @ weight.T).square().sum())


@pytest.mark.parametrize("grid", GRIDS + NARROW, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_halves_the_error_of_plain_rounding_on_unseen_inputs(grid, seed):
    weight, inputs, unseen = layer(seed)
    solved = solve(weight, inputs, grid)
    actual = error(weight, solved.dequantized(grid), unseen)
    assert actual < 0.5 * error(weight, rounded(weight, grid), unseen)
    assert actual / 2 < solved.error < actual * 3


@pytest.mark.parametrize("seed", range(5))
def test_the_blocked_sweep_is_the_plain_one(seed):
    weight, inputs, _ = layer(seed, width=96)
    order = torch.randperm(96)
    factor = torch.linalg.cholesky((inputs.T @ inputs + 50 * torch.eye(96))[order][:, order]).T.contiguous()
    arranged = weight.T[order].contiguous()
    codes, scales, zero_points, losses = round_with_feedback(arranged, factor, order, INT4)

    errors = torch.zeros_like(arranged)
    for j in reversed(range(96)):
        scale, zero = scales[:, order[j] // 32], zero_points[:, order[j] // 32]
        target = arranged[j] + factor[j] @ errors / factor[j, j]
        code = codes[:, order[j]].float()
        assert ((target / scale + zero).clamp(0, 15) - code).abs().max() < 0.501
        errors[j] = arranged[j] - (code - zero) * scale
    torch.testing.assert_close(losses, (factor @ errors).square().sum(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("grid", GRIDS[:3], ids=str)
@pytest.mark.parametrize("width", [96, 800])
def test_beams_err_less_on_unseen_inputs_and_report_their_true_loss(grid, width):
    weight, inputs, unseen = layer(width, width=width, rows=37)
    order, gram = torch.randperm(width), inputs.T @ inputs
    damped = gram + 0.01 * gram.diagonal().diag()
    factor = torch.linalg.cholesky(damped[order][:, order]).T.contiguous()
    errors = []
    for beams in (1, 16):
        codes, scales, zeros, losses = round_with_feedback(weight.T[order].contiguous(), factor, order, grid, beams)
        assert codes.max() <= grid.top
        solved = ((codes.view(*scales.shape, -1).float() - zeros[..., None]) * scales[..., None]).flatten(1)
        torch.testing.assert_close(losses, (factor @ (weight - solved).T[order]).square().sum(0), rtol=1e-3, atol=0)
        errors.append(error(weight, solved, unseen))
    assert errors[1] < 0.98 * errors[0]


def test_refined_scales_favour_the_inputs_that_feedback_cannot_make_up_for(monkeypatch):
    torch.manual_seed(0)
    weight, inputs = torch.randn(300, 128), torch.randn(4000, 128) * torch.randn(128).mul(0.7).exp()
    refined = error(weight, solve(weight, inputs).dequantized(INT4), inputs)
    monkeypatch.setattr("vlmfarm_engine.stages.compress.solver.channels._MOST_REFINED", 1)
    assert refined < 0.95 * error(weight, solve(weight, inputs).dequantized(INT4), inputs)


def test_readers_make_up_for_the_error_of_earlier_layers():
    weight, inputs, unseen = layer(0)
    distortion = torch.eye(128) + 0.02 * torch.randn(128, 128)
    grid = GRIDS[3]
    solved = solve(weight, inputs @ distortion, grid, float_inputs=inputs).dequantized(grid)

    def miss(candidate):
        return (unseen @ distortion @ candidate.T - unseen @ weight.T).square().sum()

    assert miss(solved) < 0.25 * miss(weight)


def test_a_writer_gives_the_outputs_that_it_is_asked_for():
    weight, inputs, unseen = layer(1)
    wanted = weight + 0.02 * torch.randn_like(weight)
    output_projection = problem(weight, inputs, inputs @ wanted.T, GRIDS[3], source_rows=torch.arange(128))
    solved = output_projection.solve_output_projection(weight, GRIDS[3]).dequantized(GRIDS[3])
    assert error(wanted, solved, unseen) < 0.1 * error(wanted, weight, unseen)


@pytest.mark.parametrize("seed", range(3))
def test_a_correction_that_holds_for_the_fitted_tokens_alone_is_not_applied(seed):
    weight, inputs, unseen = layer(seed, tokens=400)
    drift = 0.2 * inputs @ torch.randn(128, 128) / 128**0.5
    drift[-100:] *= -1  # The held-out tokens are of another kind, and call for the opposite.

    solved = solve(weight, inputs, float_inputs=inputs + drift).dequantized(INT4)

    assert error(weight, solved, unseen) < error(weight, rounded(weight, INT4), unseen)


def test_the_damping_follows_how_unlike_the_held_out_tokens_are():
    weight, inputs, alike = layer(0)
    _, _, unlike = layer(1)
    moments = Moments(128, 128)
    moments.accumulate(evenly(inputs, 0 * inputs))

    near, far = (regularize(moments, [evenly(held, 0 * held)], [weight], [INT4]).damping for held in (alike, unlike))

    assert near <= 1 / 4
    assert far >= 64


def test_moments_weigh_tokens():
    torch.manual_seed(0)
    inputs, targets, weights = torch.randn(50, 250), torch.randn(50, 7), torch.rand(50)
    moments = Moments(250, 7)
    moments.accumulate(TokenBatch(inputs, targets, weights))
    torch.testing.assert_close(moments.cross, inputs.T * weights @ targets)
    torch.testing.assert_close(moments.take_gram(), inputs.T * weights @ inputs)


@pytest.mark.parametrize("factor", [300, 1 / 300])
def test_a_few_huge_channels_cost_little(factor):
    weight, inputs, unseen = layer(2)
    skew = torch.ones(128).index_fill(0, torch.tensor([3, 40, 77, 100]), factor)
    usual = error(weight, solve(weight, inputs).dequantized(INT4), unseen)
    skewed = solve(weight / skew, inputs * skew).dequantized(INT4)
    assert error(weight / skew, skewed, unseen * skew) < 1.6 * usual


@pytest.mark.parametrize(
    "make", [lambda x: x[:3].repeat(4, 1), lambda x: x[:1].repeat(500, 1), lambda x: x * (x[0] > 0.5)]
)
def test_a_singular_hessian_is_solved_and_not_rounded(make):
    weight, inputs, _ = layer(3)
    few = make(inputs)
    assert error(weight, solve(weight, few).dequantized(INT4), few) < 0.8 * error(weight, rounded(weight, INT4), few)


@pytest.mark.parametrize("tokens", [3, 12, 60])
def test_a_few_tokens_do_no_harm_to_the_rest(tokens):
    weight, inputs, unseen = layer(3)
    solved = solve(weight, inputs[:tokens]).dequantized(INT4)
    assert error(weight, solved, unseen) < error(weight, rounded(weight, INT4), unseen)


@pytest.mark.parametrize("beams", [1, 16])
def test_zero_inputs_and_zero_weights_stay_finite(beams):
    weight, inputs, _ = layer(4)
    weight[:10], weight[:, :32] = 0, 0
    for given in (inputs, torch.zeros_like(inputs)):
        solved = solve(weight, given, beams=beams).dequantized(INT4)
        assert solved.isfinite().all()
        assert solved[:10].abs().max() < 1e-20


def test_bf16_products_are_close_enough_to_solve_with():
    weight, inputs, unseen = layer(5)
    with bf16_matmuls(True):
        sums, outputs = matmul(inputs, weight.T), linear(inputs, weight)
        solved = solve(weight, inputs).dequantized(INT4)
    rounded_operands = inputs.bfloat16().float() @ weight.bfloat16().float().T
    # A CPU without bf16 instructions ignores the mode.
    assert any(torch.allclose(sums, own, atol=1e-5) for own in (rounded_operands, inputs @ weight.T))
    torch.testing.assert_close(outputs, rounded_operands, rtol=2**-8, atol=1e-5)  # one rounding, of the finished sum
    assert not torch.allclose(outputs, linear(inputs, weight))
    assert error(weight, solved, unseen) < 1.1 * error(weight, solve(weight, inputs).dequantized(INT4), unseen)


@pytest.mark.parametrize("grid", GRIDS + NARROW, ids=str)
def test_packing_loses_nothing(grid):
    codes = torch.randint(grid.top + 1, (6, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(unpack_codes(pack_codes(codes, grid), grid), codes.flatten())
    assert pack_codes(codes, grid).nbytes == codes.numel() * max(grid.bits, 4) // 8


@pytest.mark.parametrize("grid", GRIDS[3:], ids=str)
def test_the_head_keeps_columns_that_its_norm_makes_large(grid):
    weight, _, unseen = layer(6, rows=1500)
    norm = torch.ones(128).index_fill(0, torch.tensor([5, 9]), 300)
    assert error(weight / norm, round_head(weight / norm, norm.mul, grid).dequantized(grid), unseen * norm) < 2e-4
