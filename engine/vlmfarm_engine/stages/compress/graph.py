"""Puts solved weights into the float language graph, in the form that NNCF writes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.graphs.weights import Weight, constant_floats, converted, graph_weights
from vlmfarm_engine.stages.compress.plan import Plan
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized, pack_codes
from vlmfarm_engine.stages.compress.streams import Solution

_F16_LARGEST, _F16_SMALLEST_USEFUL = 65504.0, 2.0**-18


def insert_weights(graph: ov.Model, solution: Solution, plan: Plan, inputs: Iterable[Sequence[str]]) -> None:
    """Replaces every matrix of `graph`, and folds the inverse channel scales into the norms and the biases.

    Each of `inputs` names projections that share their channel scales. Those of the others are in the rows before
    them already. The graph shares the solution's memory.
    """
    weights = {weight.name: weight for weight in graph_weights(graph)}
    if unmatched := sorted(weights.keys() ^ solution.keys()):
        message = f"The exported language graph and the model differ in these matrices: {', '.join(unmatched[:5])}."
        raise VlmfarmError(ErrorCode.EXPORT_FAILED, message)
    for name, weight in weights.items():
        solved = solution[name]
        weight.consumer.input(weight.port).replace_source_output(_decompressed(weight, solved, plan[name]))
        for target in weight.consumer.output(0).get_target_inputs():
            if target.get_node().get_type_name() == "Add":  # the bias
                _divide_constant(target.get_node(), solved.output_scales, f"{name}.bias")
    for names in inputs:
        _divide_input([weights[name] for name in names], solution[names[0]].input_scales)


def _decompressed(weight: Weight, solved: Quantized, grid: Grid) -> Any:
    """Constant, Convert, Subtract the zero point, Multiply by the scale, Reshape, Convert."""
    (*rows, columns), name = weight.stored_shape, f"{weight.name}.weight"
    shape = [*rows, columns // grid.group_size, grid.group_size] if grid.group_size else [*rows, columns]
    per_group = [*shape[:-1], 1]
    scales = (solved.scales / solved.output_scales[:, None]).view(per_group).numpy()
    # A matrix that float16 cannot hold keeps float32 scales, and so stays finite.
    in_range = np.abs(scales).max() * grid.top < _F16_LARGEST and np.median(np.abs(scales)) > _F16_SMALLEST_USEFUL
    real = np.float16 if in_range else np.float32

    node = ops.convert(_integers(solved.packed, shape, grid, name, shared=True), real, name=f"{name}/convert")
    if not grid.is_signed:
        stored, stored_shape = (solved.zero_points[:1, :1], []) if grid.symmetric else (solved.zero_points, per_group)
        zero_points = _integers(pack_codes(stored, grid), stored_shape, grid, f"{name}/zero_point", shared=False)
        zero_points = ops.convert(zero_points, real, name=f"{name}/zero_point/convert")
        node = ops.subtract(node, zero_points, name=f"{name}/zero_point/subtract")
    node = ops.multiply(node, ops.constant(scales.astype(real), name=f"{name}/scale"), name=f"{name}/fq_weights_1")
    if grid.group_size:
        whole = ops.constant(np.array([*rows, columns], np.int64), name=f"{name}/shape")
        node = ops.reshape(node, whole, special_zero=False, name=f"{name}/reshape")
    wanted = weight.consumer.input_value(weight.port).get_element_type()
    return ops.convert(node, wanted, name=f"{name}/fq_weights_1/convert").output(0)


def _integers(packed: Tensor, shape: Sequence[int], grid: Grid, name: str, shared: bool) -> Any:
    """A shared constant does not keep its memory alive: the caller must."""
    served = getattr(ov.Type, f"{'i' if grid.is_signed else 'u'}{max(grid.bits, 4)}")
    values = ov.Tensor(packed.numpy(), ov.Shape(shape), served)
    if is_narrow := grid.bits < 4 and len(shape) > 0:
        values, shared = converted(values, getattr(ov.Type, f"u{grid.bits}")), False
    constant = ov.op.Constant(values, shared_memory=shared)
    constant.set_friendly_name(name)
    # The CPU's own kernels for u3 and u2 are slower than u4's, or do not compile. It folds this node when it loads.
    return ops.convert(constant, served, name=f"{name}/widen") if is_narrow else constant


def _divide_input(weights: Sequence[Weight], scales: Tensor) -> None:
    """Folded into the norm's weight, this costs nothing. The exporter drops a norm weight that is all ones."""
    source, name = weights[0].consumer.input_value(0), f"{weights[0].name}.input_scale"
    users = [
        target.get_node() for target in source.get_target_inputs() if target.get_node().get_type_name() != "ShapeOf"
    ]
    is_own_norm = source.get_node().get_type_name() == "Multiply" and len(users) == len(weights)
    if (scales == 1).all() or (is_own_norm and _divide_constant(source.get_node(), scales, name)):
        return
    divided = ops.multiply(source, ops.constant((1 / scales).numpy(), name=name), name=f"{name}/multiply")
    for weight in weights:
        weight.consumer.input(0).replace_source_output(divided.output(0))


def _divide_constant(node: Any, divisors: Tensor, name: str) -> bool:
    """Divide the node's constant operand, if it has one. Other users of the constant keep it as it was."""
    for operand in node.inputs():
        source = operand.get_source_output().get_node()
        if source.get_type_name() == "Convert":
            source = source.input_value(0).get_node()
        if source.get_type_name() == "Constant":
            values = constant_floats(source)
            operand.replace_source_output(ops.constant(values / divisors.numpy(), name=name).output(0))
            return True
    return False
