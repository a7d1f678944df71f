"""Load a bundle's PagedAttention language model. This needs OpenVINO and nothing else.

    core = openvino.Core()
    compiled = core.compile_model(read_paged_model(core, "path/to/bundle"), "CPU")

`python paged/load.py` does just that, and prints the inputs. Take the type and shape of `key_cache.N` and
`value_cache.N` from the compiled model.
"""

import json
import sys
from pathlib import Path

import openvino as ov

STATEFUL_GRAPH = "openvino_language_model.xml"
PAGED_GRAPH = "paged/openvino_language_model.xml"
HEAD_SIZES = "paged/attention.json"
SHARED = "shared:"


def read_paged_model(core: ov.Core, bundle: str | Path) -> ov.Model:
    """The paged graph with the stateful graph's weights, which stay memory-mapped."""
    bundle = Path(bundle)
    core.get_versions("CPU")  # The reader only knows PagedAttentionExtension once a plug-in is loaded.
    model = core.read_model(bundle / PAGED_GRAPH)

    # Each input named "shared:NAME" stands for the stateful graph's constant NAME.
    stateful = core.read_model(bundle / STATEFUL_GRAPH)
    constants = {op.get_friendly_name(): op for op in stateful.get_ops() if op.get_type_name() == "Constant"}
    for parameter in model.get_parameters():
        if (name := parameter.get_friendly_name()).startswith(SHARED):
            for consumer in parameter.output(0).get_target_inputs():
                consumer.replace_source_output(constants[name.removeprefix(SHARED)].output(0))
            model.remove_parameter(parameter)

    # Saving a graph drops the head counts and sizes that its attention nodes need to compile.
    head_sizes = json.loads((bundle / HEAD_SIZES).read_text(encoding="utf-8"))
    for op in model.get_ops():
        for key, value in head_sizes.get(op.get_friendly_name(), {}).items():
            op.get_rt_info()[key] = value
    model.validate_nodes_and_infer_types()
    return model


if __name__ == "__main__":
    runtime = ov.Core()
    folder = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    for port in runtime.compile_model(read_paged_model(runtime, folder), "CPU").inputs:
        print(port.get_any_name(), port.get_element_type().get_type_name(), port.get_partial_shape())
