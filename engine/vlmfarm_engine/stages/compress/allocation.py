"""Mixed precision: gives more bits to the projections where they remove the most KL for each byte."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vlmfarm_core.spec import GROUP_SIZES, LEAST_BITS, Quantization
from vlmfarm_engine.stages.compress.plan import Plan, backup_grid
from vlmfarm_engine.stages.compress.solver.quantized import Grid

# Halving a group narrows its range, and so takes about a fifth off the squared error.
_ERROR_BY_GROUP_SIZE = 1 / 3
# Relative to int4's. A step is twice as wide for each bit less, and int2 also clips more than feedback can repair.
_ERROR_BY_BITS = {2: 28.0, 3: 4.6, 4: 1.0, 8: 0.01}


@dataclass(frozen=True)
class ProjectionCost:
    """One projection on its first grid."""

    shape: tuple[int, int]
    grid: Grid
    kl_cost: float
    """Proportional to the KL that it adds."""

    def kl_cost_on(self, grid: Grid) -> float:
        return self.kl_cost * self._error(grid) / self._error(self.grid)

    def _error(self, grid: Grid) -> float:
        group_size = 128 if grid.bits == 8 else grid.group_size or self.shape[1]
        return float(_ERROR_BY_BITS[grid.bits] * group_size**_ERROR_BY_GROUP_SIZE)

    def size_on(self, grid: Grid) -> float:
        return grid.size(*self.shape)


def plan_for_ratio(costs: Mapping[str, ProjectionCost], recipe: Quantization) -> Plan:
    """At most `recipe.ratio` of the weights stay in its format: those that add the least KL for each weight."""
    counts = {name: cost.shape[0] * cost.shape[1] for name, cost in costs.items()}
    room = recipe.ratio * sum(counts.values())
    plan = dict.fromkeys(costs, backup_grid(recipe))
    for name in sorted(costs, key=lambda name: costs[name].kl_cost / counts[name]):
        if costs[name].grid.bits < 8 and counts[name] <= room:
            plan[name] = costs[name].grid
            room -= counts[name]
    return plan


def plan_for_error_share(costs: Mapping[str, ProjectionCost], start: Plan, share: float, recipe: Quantization) -> Plan:
    """The smallest plan found that keeps at most `share` of the KL cost that more bits could remove from `start`."""
    return _raised(costs, start, _removable(costs, start, recipe) * share, recipe)


def smallest_plan(costs: Mapping[str, ProjectionCost], start: Plan, share: float, recipe: Quantization) -> Plan:
    """The same, but projections may also get fewer bits than in `start`, and `share` may be above 1."""
    fewest = {name: grid if grid.bits == 8 else replace(grid, bits=LEAST_BITS) for name, grid in start.items()}
    return _raised(costs, fewest, _removable(costs, start, recipe) * share, recipe)


def _removable(costs: Mapping[str, ProjectionCost], plan: Plan, recipe: Quantization) -> float:
    return sum(cost.kl_cost_on(plan[name]) - cost.kl_cost_on(backup_grid(recipe)) for name, cost in costs.items())


def _raised(costs: Mapping[str, ProjectionCost], start: Plan, allowed: float, recipe: Quantization) -> Plan:
    """A greedy knapsack: steps are taken in order of gain per byte, until the removable cost is `allowed`."""
    steps = [(*step, name) for name, cost in costs.items() for step in _steps(cost, start[name], recipe)]
    plan, left = dict(start), _removable(costs, start, recipe)
    for _, gain, grid, name in sorted(steps, key=lambda step: -step[0]):
        if allowed and left <= allowed:
            break
        plan[name] = grid
        left -= gain
    return plan


def _steps(cost: ProjectionCost, grid: Grid, recipe: Quantization) -> Iterator[tuple[float, float, Grid]]:
    """Gain per byte, gain and grid of each worthwhile step up to int8. Each buys less than the one before."""
    smaller = () if recipe.group_size else (size for size in GROUP_SIZES if size < (grid.group_size or 0))
    sizes = grid.group_size, *smaller
    options = [Grid(bits, size, grid.symmetric) for bits in range(grid.bits, 5) for size in sizes]
    while grid.bits < 8:
        steps = []
        for option in (backup_grid(recipe), *options):
            gain, added = cost.kl_cost_on(grid) - cost.kl_cost_on(option), cost.size_on(option) - cost.size_on(grid)
            if option.bits == 8 or (gain > 0 and added > 0):
                steps.append((gain / max(added, 1), gain, option))
        yield (best := max(steps, key=lambda step: step[0]))
        grid = best[2]
