"""A checkpoint to float OpenVINO graphs, with every file that a runtime needs beside them."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import openvino as ov
from openvino_tokenizers import convert_tokenizer

from vlmfarm_core.checkpoints import LICENCE_PREFIXES
from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.compat.openvino import temporary_files_in
from vlmfarm_engine.compat.transformers import save_tokenizer
from vlmfarm_engine.models.chat_template import adds_start_token, with_start_token
from vlmfarm_engine.models.families.base.configs import GENERATION_CONFIG
from vlmfarm_engine.models.families.base.dense_experts import make_experts_dense
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.graphs.files import (
    LANGUAGE_GRAPH,
    TOKENIZER_GRAPHS,
    model_graphs,
    require_written,
)
from vlmfarm_engine.system.errors import wrap_errors
from vlmfarm_engine.system.own_process import frozen_heap


def export_float(folder: Path, out_dir: Path) -> None:
    """Weights keep their stored type. A folder that is an export already has its graphs copied.

    Tracing patches PyTorch and transformers for the whole process, so nothing else may use them meanwhile.
    """
    family = open_family(folder)
    out_dir.mkdir(parents=True, exist_ok=True)
    with (
        frozen_heap(),  # the exporter collects garbage twice a graph, which would walk every imported library
        temporary_files_in(out_dir),
        warnings.catch_warnings(action="ignore"),  # the tracer warns of every shape that it reads
    ):
        if is_export := (folder / LANGUAGE_GRAPH).is_file():
            family.exporter.copy_graphs(out_dir)
        _export_text_processing(family, out_dir)
        if not is_export:
            _trace_graphs(family, out_dir)
    for graph in model_graphs(out_dir):
        require_written(graph)
    for path in folder.iterdir():
        if path.name.lower().startswith(LICENCE_PREFIXES) and path.is_file():
            shutil.copyfile(path, out_dir / path.name)


def _trace_graphs(family: Family, out_dir: Path) -> None:
    model = family.load_torch_model()
    make_experts_dense(model.decoder)
    family.exporter.export_config(model, out_dir)
    family.exporter.export_vision(model, out_dir)
    family.exporter.export_language(model, out_dir)


def _export_text_processing(family: Family, out_dir: Path) -> None:
    with wrap_errors("Cannot load the model's processor and tokenizer"):
        tokenizer = family.exporter.export_processor(out_dir)
    _write_generation_config(family, out_dir)
    padding_left = copy.deepcopy(tokenizer)
    padding_left.padding_side = padding_left.truncation_side = "left"
    with wrap_errors("Cannot use the model's chat template"):
        _write_chat_template(family, tokenizer, out_dir)
    with wrap_errors(f"Cannot export {' and '.join(TOKENIZER_GRAPHS)}", ErrorCode.EXPORT_FAILED):
        padding_left.chat_template = tokenizer.chat_template
        graphs = convert_tokenizer(padding_left, with_detokenizer=True)
        graphs[0].set_rt_info(tokenizer.chat_template, "chat_template")
        for graph, name in zip(graphs, TOKENIZER_GRAPHS, strict=True):
            ov.save_model(graph, out_dir / name)


def _write_chat_template(family: Family, tokenizer: Any, out_dir: Path) -> None:
    tokenizer.chat_template = family.prompter.chat_template
    if adds_start_token(tokenizer) and not family.prompter.tokenizes_in_pieces:
        tokenizer.chat_template = with_start_token(tokenizer, tokenizer.chat_template)
        tokenizer.add_bos_token = False  # Or transformers would give a templated text a second one.
    save_tokenizer(tokenizer, out_dir)


def _write_generation_config(family: Family, out_dir: Path) -> None:
    """The source's settings, with every end token that the checks stop at. Runtimes know only those in this file."""
    settings, named = dict(family.configs.generation), family.configs.generation_end_tokens
    tokens = [*named, *sorted(family.prompter.end_tokens.difference(named))]
    settings["eos_token_id"] = tokens[0] if len(tokens) == 1 else tokens or None
    settings.pop("ignore_eos", None)  # It means nothing to transformers, and GenAI would obey it.
    (out_dir / GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
