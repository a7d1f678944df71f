"""Writes a base model with its adapter merged as an ordinary checkpoint, one shard in memory at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.batching import split_by_total
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.spec import text_settings
from vlmfarm_engine.models.families.base.weights import read_tensors, with_tied
from vlmfarm_engine.stages.fetch.lora import Change, plan_changes

_SHARD_BYTES = 256 * 2**20


def plan_merge(
    family: Family, base: Mapping[str, Tensor], config: Mapping[str, Any], adapter: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Change], dict[str, Any]]:
    """The base's tensors under their current names, what changes in them, and what changes in the text config."""
    model = family.empty_torch_model()
    tied = model.tied_weights()
    tensors = with_tied(model.current_names(base), tied)
    changes = plan_changes(config, adapter, tensors, model.current_names, tied)
    head, table = model.head_and_table_names()
    rows = {
        name: changes[name].shape(tensors[name])[0] if name in changes else len(tensors[name]) for name in (head, table)
    }
    if (tokens := max(family.prompter.tokenizer.get_vocab().values()) + 1) > min(rows.values()) or rows[head] != rows[
        table
    ]:
        raise VlmfarmError(
            ErrorCode.INVALID_MODEL,
            f"The adapter's tokenizer has {tokens:,} tokens, its embeddings {rows[table]:,} rows and its head "
            f"{rows[head]:,}. To add tokens, save both with the adapter, through modules_to_save or "
            "save_embedding_layers.",
        )
    settings: dict[str, Any] = {"vocab_size": rows[table]}
    if head in changes or table in changes:
        settings["tie_word_embeddings"] = False
    else:
        tensors = model.current_names(base)
    return tensors, changes, settings


def write_merged(
    family: Family, configs: Path, config: Mapping[str, Any], adapter: Mapping[str, Tensor], folder: Path
) -> None:
    tensors, changes, settings = plan_merge(family, read_tensors(family.folder), config, adapter)
    shutil.copytree(configs, folder, ignore=shutil.ignore_patterns("*.index.json"), dirs_exist_ok=True)
    names = sorted(tensors)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(split_by_total([tensors[name].nbytes for name in names], _SHARD_BYTES)):
        merged = {
            name: changes[name].apply(tensors[name]) if name in changes else tensors[name].contiguous().clone()
            for name in names[shard]
        }
        save_file(merged, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(merged, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    whole = family.configs.read_json("config.json")
    text_settings(whole).update(settings)
    whole.update({key: value for key, value in settings.items() if key in whole or key == "tie_word_embeddings"})
    (folder / "config.json").write_text(json.dumps(whole, indent=2))
