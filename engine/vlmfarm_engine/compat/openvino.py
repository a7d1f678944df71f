"""Private and undocumented parts of OpenVINO and of its tokenizer converter."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino._offline_transformations import compress_model_transformation, paged_attention_transformation

from vlmfarm_engine.compat.patching import replaced


def sdpa_to_paged_attention(graph: ov.Model) -> None:
    """Converts a stateful language graph in place. Reason: this pass, which GenAI runs, has no public Python name."""
    paged_attention_transformation(graph)


def decompression_of(float16_weight: Any) -> Any:
    """A Convert node to float32 that is marked as a decompression.

    Reason: without the mark the runtime folds the two into a float32 copy. Python cannot make the attribute, and a
    string under its name is dropped on saving, so the node is taken from a small graph that OpenVINO has compressed.
    """
    values = ops.parameter([1, 2], ov.Type.f32)
    sample = ov.Model([ops.matmul(values, np.ones((2, 2), np.float32), False, False)], [values])
    compress_model_transformation(sample)
    (convert,) = (op for op in sample.get_ops() if op.get_type_name() == "Convert")
    convert.input(0).replace_source_output(float16_weight.output(0))
    convert.set_friendly_name(f"{float16_weight.get_friendly_name()}/convert")
    convert.validate_and_infer_types()
    return convert


@contextmanager
def temporary_files_in(folder: Path) -> Iterator[None]:
    """Holds for the whole process.

    Reason: the tokenizer converter saves tokenizers in the system's temporary folder, which may be small or
    read-only in a container, and takes no other folder.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch, replaced(tempfile, "tempdir", scratch):
        yield
