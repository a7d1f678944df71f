"""Solves the language model layer by layer, and saves each, so that no finished layer is solved twice."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.cache import Cache, checksum, content_key
from vlmfarm_engine.calibrate.sequences import Sequences
from vlmfarm_engine.compress.plan import Plan
from vlmfarm_engine.compress.solver.quantized import Quantized
from vlmfarm_engine.compress.streams import Solution, Streams
from vlmfarm_engine.products import bf16_products
from vlmfarm_engine.scratch import Shelf
from vlmfarm_storage.objects import ObjectStore

_FILE = "layer.safetensors"


class LayerSolver:
    """`key` names the model and the sequences. `shared` lets another worker go on from here."""

    def __init__(
        self,
        sequences: Sequences,
        cache: Cache,
        key: str,
        scratch: Path,
        shared: ObjectStore | None,
        in_bf16: bool,
        beams: int,
    ) -> None:
        self._in_bf16, self._beams = in_bf16, beams
        self._sequences, self._cache, self._key, self._scratch, self._shared = sequences, cache, key, scratch, shared

    def solve(self, plan: Plan, on_layer: Callable[[float, str], None]) -> Solution:
        """The solution's tensors are memory-mapped. A layer depends on the plan of itself and the layers before it."""
        decoder = self._sequences.model.decoder
        solutions: list[Solution] = []
        streams: Streams | None = None
        reached = 0

        def build(layer: int, key: str, folder: Path) -> None:
            nonlocal streams, reached
            if self._download(key, folder / _FILE):
                return
            streams = streams or Streams(decoder, self._sequences.batches(), shelf, self._beams)
            for earlier in range(reached, layer):
                streams.replay(earlier, plan, solutions[earlier])
            _save(streams.solve(layer, plan), folder / _FILE)
            reached = layer + 1
            self._upload(key, folder / _FILE)

        key = content_key(self._key, self._in_bf16, self._beams)
        with Shelf(self._scratch) as shelf, bf16_products(self._in_bf16):
            for layer in range(len(decoder.layers)):
                grids = {name: astuple(grid) for name, grid in plan.items() if name.startswith(f"layers.{layer}.")}
                key = content_key(key, grids)
                solutions.append(_load(self._cache.entry("layers", key, partial(build, layer, key)) / _FILE))
                done = "Solved" if reached == layer + 1 else "Restored"
                on_layer((layer + 1) / len(decoder.layers), f"{done} layer {layer + 1} of {len(decoder.layers)}")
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
