"""Solves the language model layer by layer, and saves each, so that no finished layer is solved twice."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.models.matmul import bf16_matmuls
from vlmfarm_engine.stages.calibrate.sequences import Sequences
from vlmfarm_engine.stages.compress.head import round_head
from vlmfarm_engine.stages.compress.plan import Plan
from vlmfarm_engine.stages.compress.solver.quantized import Quantized
from vlmfarm_engine.stages.compress.streams import ActivationStreams, Solution
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.system.cache import checksum, content_key
from vlmfarm_engine.system.hardware import multiplies_in_bf16
from vlmfarm_engine.system.scratch import SpillStore
from vlmfarm_engine.system.versions import code_version
from vlmfarm_storage.objects import ObjectStore

_FILE = "layer.safetensors"


class LayerSolver:
    """`shared` lets another worker go on from the layers that this one has finished."""

    def __init__(self, sequences: Sequences, beams: int, shared: ObjectStore | None, context: JobContext) -> None:
        self._sequences, self._beams, self._shared, self._context = sequences, beams, shared, context
        self._round_head = cache(partial(round_head, sequences.model.decoder.head.weight, sequences.model.decoder.norm))

    def solve(self, plan: Plan) -> Solution:
        """The solution's tensors are memory-mapped. A layer depends on the plan of itself and the layers before it."""
        decoder = self._sequences.model.decoder
        depth = len(decoder.layers)
        # A head below 8 bits is solved as one more layer.
        prefixes = [f"layers.{layer}." for layer in range(depth)] + [HEAD] * (plan[HEAD].bits < 8)
        solutions: list[Solution] = []
        streams: ActivationStreams | None = None
        reached = 0

        def build(layer: int, key: str, folder: Path) -> None:
            nonlocal streams, reached
            if self._download(key, folder / _FILE):
                return
            streams = streams or ActivationStreams(decoder, self._sequences.batches(), store, self._beams)
            for earlier in range(reached, layer):
                streams.replay(earlier, plan, solutions[earlier])
            _save(streams.solve(layer, plan) if layer < depth else streams.solve_head(plan), folder / _FILE)
            reached = layer + 1
            self._upload(key, folder / _FILE)

        in_bf16 = multiplies_in_bf16()
        key = content_key(code_version(__name__), self._sequences.key, in_bf16, self._beams)
        with SpillStore(self._context.scratch) as store, bf16_matmuls(in_bf16):
            for layer, prefix in enumerate(prefixes):
                grids = {name: astuple(grid) for name, grid in plan.items() if name.startswith(prefix)}
                key = content_key(key, grids)
                solutions.append(_load(self._context.cache.entry("layers", key, partial(build, layer, key)) / _FILE))
                done = "Solved" if reached == layer + 1 else "Restored"
                part = f"layer {layer + 1} of {depth}" if layer < depth else "the head"
                self._context.progress.advance((layer + 1) / len(prefixes), f"{done} {part}")
        if plan[HEAD].bits == 8:
            solutions.append({HEAD: self._round_head(plan[HEAD])})
        return {name: solved for solution in solutions for name, solved in solution.items()}

    # Shared layers only save time, so a store that is down, or a damaged layer, does not stop the job.

    def _download(self, key: str, file: Path) -> bool:
        if self._shared:
            with suppress(FileNotFoundError, VlmfarmError):
                self._shared.get_file(key, file)
                return self._shared.read(f"{key}.checksum") == checksum(file).encode()
        return False

    def _upload(self, key: str, file: Path) -> None:
        if self._shared:
            with suppress(VlmfarmError):
                self._shared.put_bytes(f"{key}.checksum", checksum(file).encode())
                self._shared.put_file(key, file)


def _save(solution: Solution, file: Path) -> None:
    save_file({f"{name}/{part}": value for name, one in solution.items() for part, value in vars(one).items()}, file)


def _load(file: Path) -> Solution:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(file).items():
        name, part = key.split("/")
        parts[name][part] = tensor
    return {name: Quantized(**tensors) for name, tensors in parts.items()}
