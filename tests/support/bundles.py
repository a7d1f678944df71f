"""Bundles made by plain rounding, without a job, and faults to plant in any bundle."""

import functools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nncf
import numpy as np
import openvino as ov
from openvino import opset13 as ops

from tests.support.checkpoints import float_export
from tests.support.inputs import builtin_checks
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import EXACT, core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, model_graphs
from vlmfarm_engine.models.graphs.weights import graph_weights
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.samples.selection import Selection
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.paged_attention import convert_to_paged_attention
from vlmfarm_engine.stages.verify.baseline import Baseline
from vlmfarm_engine.stages.verify.budget import CheckBudget
from vlmfarm_engine.stages.verify.stage import verify
from vlmfarm_engine.system.cache import Cache

WHOLE_BUDGET = CheckBudget(is_reduced=False, long_prompt_pictures=(0, 1))


def rounded_bundle(export, out_dir, mode="int4_asym", group_size=32):
    shutil.copytree(export, out_dir, ignore=shutil.ignore_patterns("openvino_*_model.*"))
    for graph in model_graphs(export):
        options = {"mode": nncf.CompressWeightsMode.INT8_SYM}
        if graph.name == LANGUAGE_GRAPH:
            options = {"mode": nncf.CompressWeightsMode(mode), "group_size": group_size}
        model = nncf.compress_weights(core.read_model(graph), **options)
        ov.save_model(model, out_dir / graph.name, compress_to_fp16=False)
    convert_to_paged_attention(out_dir)
    return out_dir


@functools.cache
def _shared_bundle(name):
    folder = tempfile.TemporaryDirectory()  # removed when the process ends
    return folder, rounded_bundle(float_export(name), Path(folder.name) / name)


def copy_of_bundle(name, tmp_path):
    """A rounded bundle of a stand-in checkpoint, free to change."""
    return shutil.copytree(_shared_bundle(name)[1], tmp_path / "bundle")


@functools.cache
def _shared_cache():
    folder = tempfile.TemporaryDirectory()
    return folder, Cache(Path(folder.name), 10**9).__enter__()


@dataclass
class Verifier:
    export: Path
    baseline: Baseline
    context: JobContext

    def run(self, bundle):
        return verify(bundle, self.export, self.baseline, self.context)


def verifier_of(export, samples=None, budget=WHOLE_BUDGET, **spec):
    """With the float export as the reference. Its bundles are NNCF's, so that is the recipe unless another is given."""
    family, checks = open_family(export), builtin_checks(4)
    selection = Selection("builtin", [], [], "own" if samples else "builtin", samples or checks, [], checks[0], [])
    spec = CompressionSpec(model="m", **{"quantization": {"method": "nncf"}, **spec})
    scratch, cache = _shared_cache()
    context = JobContext(cache, Path(scratch.name), ProgressTracker(lambda event: None))
    return Verifier(export, Baseline(GraphModel(family, EXACT), family, spec, selection, budget, context), context)


def rewrite(graph, change):
    """Save `change(model)`, which works in place, over a graph's files."""
    model = core.read_model(graph)
    change(model)
    changed = graph.with_name("changed.xml")
    ov.save_model(model, changed, compress_to_fp16=False)
    for suffix in (".xml", ".bin"):
        changed.with_suffix(suffix).replace(graph.with_suffix(suffix))


def reroute(output, through):
    """Let whatever reads an output read `through(output)`."""
    consumers = output.get_target_inputs()
    replacement = through(output).output(0)
    for consumer in consumers:
        consumer.replace_source_output(replacement)


def multiply_scales(graph, layer, factor):
    def change(model):
        scale = next(weight.scale for weight in graph_weights(model) if weight.name.endswith(layer))
        reroute(scale.output(0), lambda _: ops.constant((scale.data * factor).astype(np.float16)))

    rewrite(graph, change)


def change_paged_positions(bundle, through):
    core.get_versions("CPU")
    rewrite(bundle / "paged" / LANGUAGE_GRAPH, lambda model: reroute(model.input("position_ids"), through))


def favour_token(graph, token, after=-1):
    """Past this position the language graph says one token for ever, paged or not."""

    def change(model):
        head = next(weight for weight in graph_weights(model) if weight.name == "lm_head")
        late = ops.convert(ops.greater(model.input("position_ids"), np.int64(after)), "f32")
        push = ops.multiply(ops.unsqueeze(late, np.int64(-1)), 100 * head.rows(token, token + 1)[0])
        reroute(head.consumer.input_value(0), lambda hidden: ops.add(hidden, push))

    rewrite(graph, change)


def spell_out_attention(graph, layers):
    """Replace the first SDPA nodes by products and a softmax, as an export with eager attention has them."""

    def change(model):
        for node in [op for op in model.get_ordered_ops() if op.get_type_name() == "ScaledDotProductAttention"][
            :layers
        ]:
            query, key, value, mask, scale = node.input_values()
            scores = ops.add(ops.multiply(ops.matmul(query, key, False, True), scale), mask)
            attended = ops.matmul(ops.softmax(scores, -1), value, False, False)
            reroute(node.output(0), lambda _, attended=attended: attended)

    rewrite(graph, change)
