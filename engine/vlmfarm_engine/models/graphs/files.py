"""The graph files of a folder, and whether they are whole. It loads no model library."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from vlmfarm_core.errors import ErrorCode, VlmfarmError

LANGUAGE_GRAPH = "openvino_language_model.xml"
TEXT_EMBEDDINGS_GRAPH = "openvino_text_embeddings_model.xml"
TOKENIZER_GRAPHS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
MOST_FLOAT_BYTES = 3 * 2**30
"""OpenVINO holds a copy of the weights that it runs, so a larger language graph is never run in float."""


@dataclass(frozen=True)
class StoredConstant:
    name: str
    element_type: str
    shape: list[int]
    end: int
    """The offset in the .bin file just past its last byte."""


def graph_path(folder: Path, part: str) -> Path:
    return folder / f"openvino_{part}_model.xml"


def part_name(graph_name: str) -> str:
    """For people: `vision embeddings`."""
    return graph_name.removeprefix("openvino_").removesuffix("_model.xml").replace("_", " ")


def model_graphs(folder: Path) -> list[Path]:
    """All but the tokenizers."""
    return sorted(folder.glob("openvino_*_model.xml"))


def stored_constants(graph: Path) -> list[StoredConstant]:
    """What a graph's XML says is in its .bin file. Raises `ValueError` if the XML is cut short or damaged."""
    try:
        layers = ElementTree.parse(graph).iterfind(".//layer[@type='Const']")
    except ElementTree.ParseError as error:
        raise ValueError(error) from error
    return [
        StoredConstant(
            layer.get("name", ""),
            data.get("element_type", ""),
            [int(size) for size in re.findall(r"\d+", data.get("shape", ""))],
            int(data.get("offset", 0)) + int(data.get("size", 0)),
        )
        for layer in layers
        for data in layer.iterfind("data")
    ]


def shortfall(constants: Sequence[StoredConstant], size: int) -> str | None:
    """Says how much a .bin file of `size` bytes lacks, if anything."""
    needed = max((constant.end for constant in constants), default=0)
    return f"it has {size:,} of {needed:,} bytes" if size < needed else None


def damage(graph: Path) -> str | None:
    """Says which of a graph's two files is cut short, if either is."""
    weights = graph.with_suffix(".bin")
    try:
        lack = shortfall(stored_constants(graph), weights.stat().st_size if weights.exists() else 0)
    except ValueError:
        return f"{graph.name} is cut short: it is not whole XML"
    return lack and f"{weights.name} is cut short: {lack}"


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
