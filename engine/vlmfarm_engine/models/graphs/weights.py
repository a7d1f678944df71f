"""The weight matrices of an OpenVINO graph, whether they are floats or one of NNCF's decompression subgraphs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset13 as ops

Floats = NDArray[np.float32]

HEAD = "lm_head"
_WEIGHT_PORT = {"MatMul": 1, "Gather": 0}
_DECOMPRESSION = {"Convert", "Reshape", "Multiply", "Subtract", "Gather"}
_FLOAT_NAMES = {"f32": "fp32", "f16": "fp16", "f4e2m1": "fp4", "f8e4m3": "fp8_e4m3"}


@dataclass(frozen=True)
class Weight:
    """One matrix: `(codebook[values] or values - zero_point) * scale`. The constants stay memory-mapped."""

    name: str
    """In a language graph `layers.N.self_attn.q_proj` or `lm_head`; elsewhere the module's whole path."""
    consumer: Any
    """The MatMul or Gather node."""
    port: int
    """The consumer's input that takes the matrix."""
    values: Any
    """The Constant of floats, integers or codebook indexes."""
    scale: Any = None
    zero_point: Any = None
    codebook: Any = None
    global_scale: Any = None

    @property
    def stored_shape(self) -> list[int]:
        """[out, in] for a linear layer, and [experts, out, in] for a mixture of experts."""
        return list(self.consumer.input_value(self.port).get_shape())

    @property
    def shape(self) -> tuple[int, int]:
        """Experts count as one matrix, each below the last."""
        *rows, columns = self.stored_shape
        return math.prod(rows), columns

    @property
    def bits(self) -> int:
        return int(self.values.get_element_type().bitwidth)

    @property
    def is_float(self) -> bool:
        return self.scale is None

    @property
    def is_adapter(self) -> bool:
        """One of the two small factors that NNCF's LoRA correction puts beside a layer."""
        return self.name.endswith((".lora_A", ".lora_B"))

    @property
    def precision(self) -> str:
        """`int4_asym`, `int8_sym`, `nf4`, `mxfp4`, `cb4`, `bf16`, `fp16` and so on."""
        element = self.values.get_element_type()
        name = _FLOAT_NAMES.get(element.get_type_name(), str(element.get_type_name()))
        if self.is_float or name == "nf4":
            return name
        if self.codebook is not None:
            return f"cb{self.bits}"
        if element.is_real():
            return {"f8e8m0": "mx", "f8e4m3": "nv"}.get(self.scale.get_element_type().get_type_name(), "") + name
        # Symmetric int3 and int2 are stored unsigned, with one offset for the whole matrix.
        asymmetric = self.zero_point is not None and len(self.zero_point.shape) > 0
        return f"int{self.bits}_{'asym' if asymmetric else 'sym'}"

    @property
    def group_size(self) -> int | None:
        """How many weights share a scale. None for floats, and for one scale to a channel."""
        if self.is_float or len(self.values.shape) == len(self.stored_shape):
            return None
        return math.prod(self.values.shape) // math.prod(self.scale.shape)

    @property
    def size(self) -> int:
        """Bytes."""
        parts = (self.values, self.scale, self.zero_point, self.codebook, self.global_scale)
        return sum(part.get_byte_size() for part in parts if part is not None)

    def scales(self) -> Floats:
        return constant_floats(self.scale)

    def rows(self, start: int = 0, stop: int | None = None) -> Floats:
        """These rows in float32. Nothing else of the matrix is read."""
        height, width = self.shape
        stop = height if stop is None else min(stop, height)
        # A matrix stored as [in, out] is grouped down its rows, so one row of its constants holds several of ours.
        per_group = height // self.values.shape[0]
        first, last = start // per_group, -(-stop // per_group)

        def part(constant: Any) -> Floats:
            broadcast = len(constant.shape) != len(self.values.shape) or constant.shape[0] == 1
            return constant_floats(constant) if broadcast else constant_floats(constant, first, last)

        block = constant_floats(self.values, first, last)
        if self.codebook is not None:
            block = constant_floats(self.codebook)[block.astype(np.intp)]
        if self.zero_point is not None:
            block -= part(self.zero_point)
        with np.errstate(invalid="ignore", over="ignore"):
            for factor in (self.scale, self.global_scale):
                if factor is not None:
                    block *= part(factor)
        return block.reshape(-1, width)[start - first * per_group : stop - first * per_group]


def graph_weights(model: ov.Model) -> list[Weight]:
    """Every matrix that a MatMul or a Gather takes from constants, in the order in which the graph runs them."""
    is_language = any("logits" in output.get_names() for output in model.outputs)
    weights = []
    for node in model.get_ordered_ops():
        port = _WEIGHT_PORT.get(node.get_type_name())
        if port is None:
            continue
        source = node.input_value(port)
        shape = source.get_partial_shape()
        ranks = (2, 3) if is_language and node.get_type_name() == "MatMul" else (2,)
        if not (shape.is_static and len(shape) in ranks and source.get_element_type().is_real()):
            continue
        if parts := _constants(source.get_node(), len(shape)):
            weights.append(Weight(_name(node, parts["values"], is_language), node, port, **parts))
    return weights


def _constants(node: Any, rank: int) -> dict[str, Any] | None:
    """The constants of the subgraph that ends in this node, by their role. None if it is not a weight."""
    parts: dict[str, Any] = {}
    while (kind := node.get_type_name()) != "Constant":
        if kind not in _DECOMPRESSION:
            return None
        follow = 0
        if kind in ("Multiply", "Subtract", "Gather"):
            follow = int(kind == "Gather")
            operands = list(_leaves(node.input_value(1 - follow).get_node()))
            if any(operand.get_type_name() != "Constant" for operand in operands):
                return None
            roles = {"Multiply": ("scale", "global_scale"), "Subtract": ("zero_point",), "Gather": ("codebook",)}[kind]
            parts.update(zip(roles, operands, strict=False))
        node = node.input_value(follow).get_node()
    if len(node.shape) not in (rank, rank + 1) or ("scale" not in parts and (parts or len(node.shape) != rank)):
        return None
    return parts | {"values": node}


def _leaves(node: Any) -> Iterator[Any]:
    if node.get_type_name() in ("Convert", "Multiply"):
        for source in node.input_values():
            yield from _leaves(source.get_node())
    else:
        yield node


def _name(consumer: Any, values: Any, is_language: bool) -> str:
    # A tied or repeated constant carries another module's name, so the consumer's comes first.
    names = (consumer.get_friendly_name(), values.get_friendly_name())
    module = next((match for name in names if (match := re.match(r"__module\.([^/]+)/", name))), None)
    path: str = module[1] if module else re.sub(r"^self\.|\.?(_openvino_orig_)?weight$", "", names[1]) or "embed_tokens"
    if is_language:
        layer = re.search(r"\blayers\.\d+\..+", path)
        path = layer[0] if layer else HEAD if path.endswith("head") else path
    adapter = re.search(r"_(lora_[AB])$", names[1])
    return f"{path}.{adapter[1]}" if adapter else path


def constant_floats(constant: Any, start: int = 0, stop: int | None = None) -> Floats:
    """A constant of any element type, or a range of its first axis."""
    element, shape = constant.get_element_type(), list(constant.shape) or [1]
    stop = shape[0] if stop is None else stop
    aligned = start - start % 8  # Eight elements of any width fill whole bytes.
    packed = ov.Tensor(element, [stop - aligned, *shape[1:]])
    offset = aligned * math.prod(shape[1:]) * element.bitwidth // 8
    target = packed.data.reshape(-1).view(np.uint8)
    target[:] = constant.data.reshape(-1).view(np.uint8)[offset : offset + len(target)]
    return np.array(converted(packed, ov.Type.f32).data[start - aligned :])


def converted(values: ov.Tensor, element: ov.Type) -> ov.Tensor:
    """OpenVINO does the work, since it alone knows how it packs each type."""
    result = ov.Tensor(element, values.shape)
    result.data.fill(0)  # or the bits that pad the last byte would differ between runs
    ops.convert(ops.parameter(values.shape, values.element_type), element).evaluate([result], [values])
    return result
