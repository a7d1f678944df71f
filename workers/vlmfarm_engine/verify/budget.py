"""How much checking a model gets: decided by arithmetic, so that a slow or busy machine checks no less."""

import math
from dataclasses import dataclass

from vlmfarm_engine.graph_weights import HEAD, Weight
from vlmfarm_engine.runtime.graphs import LANGUAGE_GRAPH
from vlmfarm_engine.verify.weights import Weights

# In floating-point operations. An AVX2 core does about 6e10 a second.
_SECOND_LONG_CASE = 1e11
_CEILING_PER_CORE = 3e13

_PATCHES = 1024  # Of a typical picture or tile.
_USUAL_TOKENS = 8000  # That the least of the usual checks put through the two models.


@dataclass(frozen=True)
class Budget:
    per_token: float
    per_picture: float
    cores: int

    @classmethod
    def of(cls, weights: Weights, cores: int) -> "Budget":
        layers = [weight for weight in weights[LANGUAGE_GRAPH] if weight.name != HEAD]
        vision = [weight for graph, matrices in weights.items() if graph != LANGUAGE_GRAPH for weight in matrices]
        return cls(_operations(layers), _operations(vision) * _PATCHES, cores)

    @property
    def frugal(self) -> bool:
        """Even the least of the usual checks would take over ten minutes, as for a 7B model on two cores."""
        return self.per_token * _USUAL_TOKENS > _CEILING_PER_CORE * self.cores

    def long_cases(self, tokens: int) -> list[int]:
        """How many pictures each long prompt has: one, unless a picture costs about as much as all the tokens."""
        text = tokens * self.per_token
        if text + self.per_picture <= _SECOND_LONG_CASE:
            return [0, 1]
        return [1] if self.frugal or self.per_picture < text / 2 else [0]


def _operations(weights: list[Weight]) -> float:
    return 2.0 * sum(math.prod(weight.shape) for weight in weights if weight.consumer.get_type_name() == "MatMul")
