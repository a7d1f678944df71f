"""The page stage: the language graph after SDPA -> PagedAttention, saved without its weights."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import openvino as ov
from openvino import opset13 as ops

from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH, require_written
from vlmfarm_engine.models.runtimes import paged_loader
from vlmfarm_engine.models.runtimes.paged_conversion import to_paged
from vlmfarm_engine.models.runtimes.paged_loader import HEAD_SIZES, PAGED_GRAPH, SHARED

LOADER = "paged/load.py"
PAGED_FILES = (PAGED_GRAPH, PAGED_GRAPH.replace(".xml", ".bin"), HEAD_SIZES, LOADER)

_HEAD_KEYS = ("num_k_heads", "k_head_size", "num_v_heads", "v_head_size")
_LARGEST_SHAPE_CONSTANT = 8  # Shapes and axes stay in the graph, which cannot be read without their values.


def convert_to_paged_attention(bundle: Path) -> None:
    """Write paged/, or write it again after the language graph has changed."""
    require_written(bundle / LANGUAGE_GRAPH)
    model = core.read_model(bundle / LANGUAGE_GRAPH)
    stateful_ops = model.get_ops()
    to_paged(model)
    _name_new_nodes(model, stateful_ops)
    _share_constants(model, stateful_ops)
    head_sizes = {
        op.get_friendly_name(): {key: op.get_rt_info()[key].value for key in _HEAD_KEYS}
        for op in paged_attention_nodes(model)
    }
    (bundle / PAGED_GRAPH).parent.mkdir(exist_ok=True)
    ov.save_model(model, bundle / PAGED_GRAPH, compress_to_fp16=False)
    (bundle / HEAD_SIZES).write_text(json.dumps(head_sizes, indent=2) + "\n", encoding="utf-8")
    shutil.copyfile(paged_loader.__file__, bundle / LOADER)


def paged_attention_nodes(model: ov.Model) -> list[Any]:
    return [op for op in model.get_ordered_ops() if op.get_type_name() == "PagedAttentionExtension"]


def _name_new_nodes(model: ov.Model, stateful_ops: list[Any]) -> None:
    """OpenVINO numbers new nodes from a counter of the process, which would make each run's file differ."""
    known = {op.get_instance_id() for op in stateful_ops}
    for index, op in enumerate(model.get_ordered_ops()):
        if op.get_instance_id() not in known and op.get_type_name() not in ("Parameter", "Result"):
            op.set_friendly_name(f"paged/{op.get_type_name()}_{index}")


def _share_constants(model: ov.Model, stateful_ops: list[Any]) -> None:
    """Put an input in the place of each weight. The loader puts the stateful graph's constant back."""
    names = Counter(op.get_friendly_name() for op in stateful_ops if op.get_type_name() == "Constant")
    placeholders = []
    for op in model.get_ordered_ops():
        name = op.get_friendly_name()
        if op.get_type_name() == "Constant" and names[name] == 1 and math.prod(op.shape) > _LARGEST_SHAPE_CONSTANT:
            placeholder = ops.parameter(op.shape, op.get_element_type())
            placeholder.set_friendly_name(SHARED + name)
            for consumer in op.output(0).get_target_inputs():
                consumer.replace_source_output(placeholder.output(0))
            placeholders.append(placeholder)
    model.add_parameters(placeholders)
