"""The graph files of a folder, and how to open them."""

from pathlib import Path
from xml.etree import ElementTree

import openvino as ov

from vlmfarm_core.errors import ErrorCode, VlmfarmError

LANGUAGE_GRAPH = "openvino_language_model.xml"
TEXT_EMBEDDINGS_GRAPH = "openvino_text_embeddings_model.xml"
TOKENIZER_GRAPHS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""The runtime adds no rounding of its own, so any error is the weights'."""

core = ov.Core()


def model_graphs(folder: Path) -> list[Path]:
    return sorted(folder.glob("openvino_*_model.xml"))


def damage(graph: Path) -> str | None:
    """Say which of a graph's two files is cut short, if either is."""
    try:
        constants = ElementTree.parse(graph).iterfind(".//layer[@type='Const']/data")
    except ElementTree.ParseError:
        return f"{graph.name} is cut short: it is not whole XML"
    needed = max((int(data.attrib["offset"]) + int(data.attrib["size"]) for data in constants), default=0)
    weights = graph.with_suffix(".bin")
    size = weights.stat().st_size if weights.exists() else 0
    return f"{weights.name} is cut short: it has {size:,} of {needed:,} bytes" if size < needed else None


def require_written(graph: Path) -> None:
    """OpenVINO does not always report a failed write, so a full disk can show only as a short file."""
    if problem := damage(graph):
        raise VlmfarmError(ErrorCode.DISK_FULL, f"{problem}. The disk was probably full while it was written.")


def require_bundle(bundle: Path) -> None:
    for name in (LANGUAGE_GRAPH, TEXT_EMBEDDINGS_GRAPH, "config.json"):
        if not (bundle / name).is_file():
            raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"{bundle} is not a bundle: it has no {name}.")
    for graph in model_graphs(bundle):
        if problem := damage(graph):
            raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"{problem}. Pull the bundle again.")
