"""Compress, page and verify, in as many rounds as it takes for the bundle to pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.manifest import Layer, Repair
from vlmfarm_engine.compress.search import largest_passing_share, share_after_failure
from vlmfarm_engine.page import write_paged
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.verify import Findings, Verifier


class Rounds:
    """`write` puts into the bundle the language model that keeps a given share of the recipe's rounding error."""

    def __init__(self, write: Callable[[float], list[Layer]], bundle: Path, tracker: Tracker) -> None:
        self._write, self._bundle, self._tracker = write, bundle, tracker
        self._share = 1.0
        self.layers = write(self._share)
        self.repairs: list[Repair] = []

    def meet_target(self, verifier: Verifier, target: float) -> None:
        self._tracker.advance(1, "Measuring the distance to the quality target")
        first_layers, measured = self.layers, []

        def measure(share: float) -> float:
            self._rewrite(share)
            measured.append(verifier.tuning_kl(self._bundle))
            self._tracker.advance(1, f"KL is {measured[-1]:.3g} with {_census(self.layers)}")
            return measured[-1]

        self._rewrite(largest_passing_share(measure, target))
        self._record(first_layers, f"KL was {measured[0]:.3g} on the tuning samples, and the target is {target:g}.")

    def verify_and_repair(self, verifier: Verifier, can_raise_precision: bool) -> Findings:
        repairs = 0
        while True:
            self._tracker.enter("page", "Converting to PagedAttention")
            write_paged(self._bundle)
            self._tracker.enter("verify", "Verifying the bundle")
            findings = verifier.run(self._bundle)
            if findings.passed:
                return findings
            if not findings.repairable:
                raise findings.error()
            if not can_raise_precision:
                error = findings.error()
                raise VlmfarmError(error.code, f"{error} This recipe has no backup precision that a repair could use.")
            if all(layer.precision.startswith("int8") for layer in self.layers) or self._share == 0:
                error = findings.error()
                raise VlmfarmError(error.code, f"{error} That is the best reached, with every layer in int8.")
            self._tracker.count_checks_as_compression()
            self._tracker.enter("compress", f"Repairing. {findings.cause}")
            before = self.layers
            kl = findings.quality.kl if findings.quality else None
            self._rewrite(share_after_failure(self._share, kl, verifier.demands.max_kl, repairs))
            repairs += 1
            self._record(before, findings.cause)

    def _rewrite(self, share: float) -> None:
        if share != self._share:
            self._share, self.layers = share, self._write(share)

    def _record(self, before: Sequence[Layer], cause: str) -> None:
        earlier = {layer.name: _grid(layer) for layer in before}
        if changed := [layer for layer in self.layers if _grid(layer) != earlier.get(layer.name)]:
            repair = Repair(
                cause=cause, layers=[layer.name for layer in changed], action=f"Raised {_census(changed, 'to')}."
            )
            self.repairs.append(repair)
            self._tracker.notice(f"{repair.cause} {repair.action}")


def _grid(layer: Layer) -> str:
    return f"{layer.precision} with groups of {layer.group_size}" if layer.group_size else layer.precision


def _census(layers: Sequence[Layer], link: str = "in") -> str:
    return ", ".join(f"{count} layers {link} {grid}" for grid, count in Counter(map(_grid, layers)).most_common())
