"""The export stage: a checkpoint to float OpenVINO graphs, with every file that a runtime needs beside them."""

import copy
import gc
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import openvino as ov
from openvino_tokenizers import convert_tokenizer

from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.chat_template import adds_start_token, serving_template
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family, token_list
from vlmfarm_engine.families.failures import explained
from vlmfarm_engine.families.graphs import graph_path
from vlmfarm_engine.runtime.graphs import TOKENIZER_GRAPHS

LICENCE_PREFIXES = ("license", "licence", "notice", "copying", "use_policy")


def is_export(folder: Path) -> bool:
    return graph_path(folder, "language").is_file()


def export_float(folder: Path, out_dir: Path) -> None:
    """Weights keep their stored type. A folder that is an export already has its graphs copied.

    Tracing patches PyTorch and transformers for the whole process, so nothing else may use them meanwhile.
    """
    family = open_family(folder)
    out_dir.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # the exporter collects garbage twice a graph, which would walk every imported library
    try:
        with (
            tempfile.TemporaryDirectory(dir=out_dir) as scratch,
            patch.object(tempfile, "tempdir", scratch),
            warnings.catch_warnings(action="ignore"),  # the tracer warns of every shape that it reads
        ):
            if is_export(folder):
                family.adopt_export(out_dir)
            _export_text_processing(family, out_dir)
            if not is_export(folder):
                family.export(out_dir)
    finally:
        gc.unfreeze()
    for path in folder.iterdir():
        if path.name.lower().startswith(LICENCE_PREFIXES) and path.is_file():
            shutil.copyfile(path, out_dir / path.name)


def _export_text_processing(family: Family, out_dir: Path) -> None:
    with explained("Cannot load the model's processor and tokenizer"):
        tokenizer, template = family.export_processor(out_dir)
    _write_generation_config(family, out_dir)
    padding_left = copy.deepcopy(tokenizer)
    padding_left.padding_side = padding_left.truncation_side = "left"
    if template:
        with explained("Cannot use the model's chat template"):
            _write_chat_template(family, tokenizer, template, out_dir)
    with explained(f"Cannot export {' and '.join(TOKENIZER_GRAPHS)}", ErrorCode.EXPORT_FAILED):
        padding_left.chat_template = tokenizer.chat_template
        graphs = convert_tokenizer(padding_left, with_detokenizer=True)
        if template:
            graphs[0].set_rt_info(tokenizer.chat_template, "chat_template")
        for graph, name in zip(graphs, TOKENIZER_GRAPHS, strict=True):
            ov.save_model(graph, out_dir / name)


def _write_chat_template(family: Family, tokenizer: Any, template: str | dict[str, str], out_dir: Path) -> None:
    default = template["default"] if isinstance(template, dict) else template
    tokenizer.chat_template = serving_template(tokenizer, default, family.picture_marker)
    if adds_start_token(tokenizer):
        tokenizer.add_bos_token = False  # Or transformers would give a templated text a second one.
    tokenizer.save_pretrained(out_dir)
    # transformers does not save this, and without it Mistral's tokenizer would put no space after a special token.
    if getattr(tokenizer, "legacy", False):
        file = out_dir / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"legacy": True}, indent=2) + "\n", encoding="utf-8")


def _write_generation_config(family: Family, out_dir: Path) -> None:
    """The source's settings, with every end token that the checks stop at. Runtimes know only those in this file."""
    source = family.folder / "generation_config.json"
    with explained(f"Cannot read {source.name}"):
        settings = json.loads(source.read_bytes()) if source.is_file() else {}
        named = token_list(settings.get("eos_token_id"))
    tokens = [*named, *sorted(family.end_tokens.difference(named))]
    settings["eos_token_id"] = tokens[0] if len(tokens) == 1 else tokens or None
    settings.pop("ignore_eos", None)  # It means nothing to transformers, and GenAI would obey it.
    (out_dir / source.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
