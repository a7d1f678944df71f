import random

import pytest

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.pipeline.search import MixResult, largest_passing_share, share_after_failure, share_for_smallest
from vlmfarm_engine.stages.compress.allocation import (
    ProjectionCost,
    plan_for_error_share,
    plan_for_ratio,
    smallest_plan,
)
from vlmfarm_engine.stages.compress.plan import check_group_size, first_grid
from vlmfarm_engine.stages.compress.solver.quantized import Grid

DEFAULT = Quantization()


@pytest.mark.parametrize(
    ("columns", "bits", "size"), [(4096, 4, 128), (576, 4, 64), (96, 4, 32), (4304, 4, 16), (100, 8, None)]
)
def test_each_layer_gets_the_largest_group_that_divides_it(columns, bits, size):
    assert first_grid(1024, columns, DEFAULT) == Grid(bits, size, False)


def test_a_router_stays_in_int8_and_a_single_key_head_does_not():
    assert (first_grid(128, 2816, DEFAULT).bits, first_grid(256, 1536, DEFAULT).bits) == (8, 4)


def test_a_group_size_that_does_not_fit_names_those_that_do():
    check_group_size({576, 1536}, Quantization(group_size=64))
    with pytest.raises(VlmfarmError, match=r"576 wide.*64, 32, 16, -1"):
        check_group_size({576, 1536}, Quantization(group_size=128))


def costs_of(seed):
    draw = random.Random(seed)
    shapes = [(draw.choice([128, 512]), draw.choice([256, 1024])) for _ in range(40)]
    return {
        str(n): ProjectionCost(shape, Grid(4, 128, False), draw.lognormvariate(0, 1.5))
        for n, shape in enumerate(shapes)
    }


@pytest.mark.parametrize("seed", range(10))
def test_less_harm_costs_more_bytes(seed):
    costs = costs_of(seed)
    start = {name: cost.grid for name, cost in costs.items()}
    whole, sizes = sum(cost.kl_cost for cost in costs.values()), []
    for share in (1, 0.8, 0.5, 0.2, 0):
        plan = plan_for_error_share(costs, start, share, DEFAULT)
        assert sum(costs[name].kl_cost_on(grid) for name, grid in plan.items()) <= (share + 0.011) * whole
        sizes.append(sum(costs[name].size_on(grid) for name, grid in plan.items()))
    assert sizes == sorted(set(sizes))
    assert sizes[2] < sizes[0] + 0.25 * (sizes[-1] - sizes[0]), "half the harm goes for far less than half the bytes"
    assert {grid.bits for grid in plan.values()} == {8}


def test_a_group_size_of_the_users_binds_the_int4_layers():
    costs = costs_of(0)
    start = {name: cost.grid for name, cost in costs.items()}
    assert {grid.group_size for grid in plan_for_error_share(costs, start, 0.5, DEFAULT).values()} > {128, None}
    bound = plan_for_error_share(costs, start, 0.5, Quantization(group_size=128))
    assert {grid.group_size for grid in bound.values()} == {128, None}


@pytest.mark.parametrize("seed", range(5))
def test_ratio_raises_the_most_harmful_weights(seed):
    costs = costs_of(seed)
    plan = plan_for_ratio(costs, Quantization(ratio=0.7))
    counts = {name: cost.shape[0] * cost.shape[1] for name, cost in costs.items()}
    assert 0.65 < sum(counts[name] for name in plan if plan[name].bits == 4) / sum(counts.values()) <= 0.7
    assert plan[max(costs, key=lambda name: costs[name].kl_cost / counts[name])].bits == 8


@pytest.mark.parametrize("power", [0.7, 1, 1.5])
@pytest.mark.parametrize("target", [0.008, 0.02, 0.035])
def test_the_search_meets_the_target_and_wastes_little(power, target):
    def kl(share):
        return 0.001 + 0.04 * share**power

    assert 0.75 * target <= kl(largest_passing_share(kl, target)) <= target


def test_the_search_stops_at_both_ends():
    assert largest_passing_share(lambda share: 0.01, 0.02) == 1
    assert largest_passing_share(lambda share: 0.01 + share, 1e-6) == 0


@pytest.mark.parametrize(("kl", "target"), [(None, None), (0.0201, 0.02), (0.01, 0.02)])
def test_repairs_end_at_int8(kl, target):
    shares = [1.0]
    while shares[-1]:
        shares.append(share_after_failure(shares[-1], kl, target, len(shares) - 1))
    assert shares == sorted(set(shares), reverse=True)
    assert len(shares) <= 5


@pytest.mark.parametrize("seed", range(5))
def test_the_smallest_plan_spends_its_share_of_error_on_fewer_bytes(seed):
    costs = costs_of(seed)
    start = {name: cost.grid for name, cost in costs.items()}
    whole, sizes = sum(cost.kl_cost for cost in costs.values()), []
    for share in (100, 8, 3, 1, 0.3):
        plan = smallest_plan(costs, start, share, DEFAULT)
        assert sum(costs[name].kl_cost_on(grid) for name, grid in plan.items()) <= (share + 0.011) * whole
        sizes.append(sum(costs[name].size_on(grid) for name, grid in plan.items()))
    assert sizes == sorted(set(sizes))
    assert sizes[3] < sum(cost.size_on(cost.grid) for cost in costs.values())
    assert {grid.bits for grid in smallest_plan(costs, start, 100, DEFAULT).values()} == {2}


@pytest.mark.parametrize("power", [0.8, 1, 1.3])
@pytest.mark.parametrize("target", [0.004, 0.03, 0.15])
def test_the_search_for_the_smallest_goes_down_as_well_as_up(power, target):
    def measure(share):
        return MixResult(kl := 0.01 * share**power, kl <= target)

    assert 0.6 * target <= measure(share_for_smallest(measure, target))[0] <= target


@pytest.mark.parametrize("cliff", [0.2, 2, 6, 11])
def test_the_search_for_the_smallest_stops_short_of_a_fall_in_accuracy(cliff):
    assert cliff / 2 < share_for_smallest(lambda share: MixResult(0.005 * share, share < cliff), 0.15) < cliff
    assert share_for_smallest(lambda share: MixResult(0.005 * share, False), 0.15) < 0.02


def test_a_failure_that_chance_explains_does_not_end_the_way_down():
    assert share_for_smallest(lambda share: MixResult(0.005 * share, 2 < share < 6, is_clear=share > 6), 0.15) >= 4
    assert share_for_smallest(lambda share: MixResult(0.005 * share, False, is_clear=False), 0.15) < 1
