"""The export stage: a checkpoint to float OpenVINO graphs, with every file that a runtime needs beside them."""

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
from optimum.exporters.openvino.utils import COMPLEX_CHAT_TEMPLATES

from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family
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
        tokenizer, chat_template = family.export_processor(out_dir)
    _write_generation_config(family, tokenizer, out_dir)
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    with explained(f"Cannot export {' and '.join(TOKENIZER_GRAPHS)}", ErrorCode.EXPORT_FAILED):
        graphs = convert_tokenizer(tokenizer, with_detokenizer=True)
        if chat_template:
            graphs[0].set_rt_info(_genai_template(tokenizer, chat_template), "chat_template")
        for graph, name in zip(graphs, TOKENIZER_GRAPHS, strict=True):
            ov.save_model(graph, out_dir / name)


def _genai_template(tokenizer: Any, template: str) -> str:
    """GenAI tokenizes a chat with no special tokens added, so the template must write the start token itself."""
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    plain: str = COMPLEX_CHAT_TEMPLATES.get(template, template)
    start = tokenizer.bos_token
    if not start or tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        return plain
    text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    if text.startswith(start):
        return plain
    # SentencePiece puts a space before a text, and some of its versions none after a special token.
    gap = "" if tokenizer.encode(start + text, add_special_tokens=False) == tokenizer.encode(text) else " "
    return f"{{{{ bos_token + '{gap}' }}}}{plain}"


def _write_generation_config(family: Family, tokenizer: Any, out_dir: Path) -> None:
    """The source's settings, with end tokens even where it names none: GenAI would never stop."""
    source = family.folder / "generation_config.json"
    with explained(f"Cannot read {source.name}"):
        settings = json.loads(source.read_bytes()) if source.is_file() else {}
        if settings.get("eos_token_id") is None:
            settings["eos_token_id"] = tokenizer.eos_token_id
    (out_dir / source.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
