"""The two forms of the language graph, compiled: stateful and paged."""

import itertools
import mmap
import re
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray
from openvino import opset13 as ops
from torch import Tensor

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.models.runtimes.paged_loader import read_paged_model

_WANTED = "wanted_tokens"
_BLOCK_TOKENS = 32  # Fixed by the CPU plug-in.


class GraphDecoder(Protocol):
    def start(self, capacity: int, /) -> None:
        """Begin a sequence that will have this many tokens at most."""

    def feed(self, tokens: Prompt, last: int = 1) -> Tensor:
        """Go on with the sequence. Gives the logits [last, vocabulary] that follow each of the last tokens."""


class StatefulDecoder:
    def __init__(self, family: Family, ov_config: dict[str, str]) -> None:
        self._feeder = family.feeder
        self._graph = _with_wanted_tokens(core.read_model(family.folder / LANGUAGE_GRAPH), token_axis=1)
        self._request = core.compile_model(self._graph, "CPU", ov_config).create_infer_request()
        self._past = 0

    def start(self, capacity: int) -> None:
        self._request.reset_state()
        self._past = 0

    def feed(self, tokens: Prompt, last: int = 1) -> Tensor:
        feed = self._feeder.language_inputs(self._graph, tokens, self._past)
        feed[_WANTED] = np.arange(len(tokens) - last, len(tokens))
        self._past += len(tokens)
        return torch.from_numpy(self._request.infer(feed)["logits"][0]).float()


class PagedDecoder:
    """Runs the language graph with PagedAttention, on one sequence or on several in a batch."""

    def __init__(self, family: Family, ov_config: dict[str, str], graph: ov.Model | None = None) -> None:
        """`graph` stands in for the one in paged/."""
        self._feeder = family.feeder
        self._graph = _with_wanted_tokens(graph or read_paged_model(core, family.folder), token_axis=0)
        self._compiled = core.compile_model(self._graph, "CPU", ov_config)
        self._request = self._compiled.create_infer_request()
        self._past: list[int] = []
        self._tables: list[list[int]] = []
        self._unused_blocks = itertools.count()
        self._caches = _BlockTables(self._request, r"(key|value)_cache\.\d+")
        # Linear attention has a block for each sequence, and as many again for their checkpoints.
        self._states = _BlockTables(self._request, r"\w+_state_table\.\d+")
        self._checkpoints: dict[int, int] = {}

    def cache_bytes(self, tokens: int) -> int:
        return _blocks(tokens) * self._caches.block_bytes + 2 * self._states.block_bytes

    @property
    def precision(self) -> str:
        return str(self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())

    def start(self, *capacities: int) -> None:
        """Begins a sequence for each number, which is the most tokens that it will have."""
        self._past, self._tables = [0] * len(capacities), [[] for _ in capacities]
        self._unused_blocks = itertools.count()
        self._caches.allocate(sum(map(_blocks, capacities)))
        self._states.allocate(2 * len(capacities))

    def copy_sequence(self, source: int, target: int) -> None:
        """`target` is still empty, and gets blocks of its own."""
        self._past[target] = self._past[source]
        self._states.copy([source], [target])
        self._tables[target] = [next(self._unused_blocks) for _ in self._tables[source]]
        self._caches.copy(self._tables[source], self._tables[target])

    def checkpoint(self, sequence: int) -> None:
        self._checkpoints[sequence] = self._past[sequence]
        self._states.copy([sequence], [len(self._past) + sequence])

    def rewind(self, sequence: int, tokens: int) -> int:
        """A recurrent state can only go back to its checkpoint. Gives the number of further tokens that this lost."""
        wanted = self._past[sequence] = self._past[sequence] - tokens
        if tokens and self._states.block_bytes:
            self._past[sequence] = self._checkpoints[sequence]
            self._states.copy([len(self._past) + sequence], [sequence])
        return wanted - self._past[sequence]

    def feed(self, tokens: Prompt, last: int = 1) -> Tensor:
        return self.feed_batch({0: len(tokens)}, tokens, last)[0]

    def feed_batch(self, batch: Mapping[int, int], tokens: Prompt, last: int = 1) -> Tensor:
        """`batch` says how many of `tokens` go on with each sequence. Gives logits [len(batch), last, vocabulary]."""
        lengths = {sequence: self._past[sequence] + count for sequence, count in batch.items()}
        # The sequences' blocks alternate in the cache, as they come to in a server.
        while short := [own for own, length in lengths.items() if len(self._tables[own]) < _blocks(length)]:
            for sequence in short:
                self._tables[sequence].append(next(self._unused_blocks))
        tables = [self._tables[sequence][: _blocks(length)] for sequence, length in lengths.items()]
        ends = list(itertools.accumulate(batch.values()))
        layout = {
            "past_lens": [self._past[sequence] for sequence in batch],
            "subsequence_begins": [0, *ends],
            "block_indices": [block for table in tables for block in table],
            "block_indices_begins": [0, *itertools.accumulate(map(len, tables))],
            "max_context_len": max(lengths.values()),
        }
        if self._states.block_bytes:
            layout |= {
                "la.past_lens": layout["past_lens"],
                "la.block_indices": [block for sequence in batch for block in (sequence, sequence)],  # read, written
                "la.block_indices_begins": list(range(0, 2 * len(batch) + 1, 2)),
                "la.cache_interval": [0] * len(batch),
            }
        feed = self._feeder.language_inputs(self._graph, tokens)
        feed |= {name: np.array(value, np.int32) for name, value in layout.items()}
        feed[_WANTED] = np.concatenate([np.arange(end - last, end) for end in ends])
        self._past = [lengths.get(sequence, past) for sequence, past in enumerate(self._past)]
        return torch.from_numpy(self._request.infer(feed)["logits"]).float().reshape(len(batch), last, -1)


class _BlockTables:
    """The inputs of a request whose names match a pattern. Each is a table of blocks."""

    def __init__(self, request: ov.InferRequest, pattern: str) -> None:
        self._request = request
        self._blocks = {
            port.get_any_name(): ov.Tensor(port.get_element_type(), port.get_partial_shape()[1:].get_shape())
            for port in request.get_compiled_model().inputs
            if re.fullmatch(pattern, port.get_any_name())
        }
        self._tables: list[NDArray[np.uint8]] = []
        self.block_bytes: int = sum(block.byte_size for block in self._blocks.values())

    def allocate(self, count: int) -> None:
        self._tables = []
        for name, block in self._blocks.items():
            # Zeros that take memory only where they are used, since most answers end long before their limit.
            table = np.frombuffer(mmap.mmap(-1, count * block.byte_size, access=mmap.ACCESS_COPY), np.uint8)
            self._request.set_tensor(name, ov.Tensor(table, ov.Shape([count, *block.shape]), block.element_type))
            self._tables.append(table.reshape(count, -1))

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for table in self._tables:
            table[targets] = table[sources]


def _blocks(tokens: int) -> int:
    return -(-tokens // _BLOCK_TOKENS)


def _with_wanted_tokens(graph: ov.Model, token_axis: int) -> ov.Model:
    """Run the head on chosen tokens only, as GenAI does: a long prompt's logits would take gigabytes."""
    result = graph.output("logits").get_node()
    producer = result.input_value(0).get_node()
    while producer.get_type_name() in ("Multiply", "Tanh", "Divide"):  # a soft cap on the logits
        producer = producer.input_value(0).get_node()
    port = (producer if producer.get_type_name() == "MatMul" else result).input(0)
    wanted = ops.parameter([-1], ov.Type.i64)
    wanted.output(0).set_names({_WANTED})
    port.replace_source_output(ops.gather(port.get_source_output(), wanted, token_axis).output(0))
    graph.add_parameters([wanted])
    graph.validate_nodes_and_infer_types()
    result.output(0).get_tensor().set_names({"logits"})
    return graph
