"""Each test first shows that the library still needs the patch, and then that the patch works."""

from contextlib import nullcontext

import openvino as ov
import pytest
import torch
from optimum.exporters.openvino import convert, model_configs
from transformers import MistralConfig, Qwen3Config

from vlmfarm_engine.compat import optimum
from vlmfarm_engine.models.families.base.tracing import export_module


class Counted(torch.nn.Linear):
    traces = 0

    def forward(self, values):
        self.traces += 1
        return values * 2


def export(tmp_path, monkeypatch, **patches):
    for name, value in patches.items():
        monkeypatch.setattr(optimum, name, value)
    export_module(module := Counted(2, 2), tmp_path, "part", {"values": torch.ones(1, 2)}, {})
    return module.traces


def test_the_exporter_traces_once_and_only_with_the_patch(tmp_path, monkeypatch):
    assert export(tmp_path, monkeypatch) == 1
    assert export(tmp_path, monkeypatch, replaced=lambda *_: nullcontext()) > 1


def test_a_graph_is_changed_before_its_only_save(tmp_path):
    config = model_configs.get_vlm_text_embeddings_config("qwen3", Qwen3Config(), "int64", "fp32")
    table, save_model = torch.nn.Embedding(Qwen3Config().vocab_size, 2), convert.save_model
    table.config = Qwen3Config()

    optimum.export_graph(table, config, tmp_path / "g.xml", False, lambda graph: graph.set_rt_info("yes", "changed"))

    assert ov.Core().read_model(tmp_path / "g.xml").get_rt_info("changed").value == "yes"
    assert convert.save_model is save_model


def test_position_ids_get_their_axes():
    config = model_configs.get_vlm_text_generation_config("qwen3", Qwen3Config(num_hidden_layers=1), "int64", "fp32")
    assert (config.generate_dummy_inputs()["position_ids"].ndim, 0 in config.inputs["position_ids"]) == (2, True)

    optimum.add_position_axes(config, 4)

    assert config.generate_dummy_inputs(framework="pt")["position_ids"].shape[0] == 4
    assert list(config.inputs["position_ids"]) == [1, 2]


def test_mistrals_embeddings_have_an_export_config_only_with_the_patch():
    with pytest.raises(TypeError, match="allow_new"):
        model_configs.get_vlm_text_embeddings_config("mistral", MistralConfig(), "int64", "fp32")

    assert "input_ids" in optimum.text_embeddings_config("mistral", MistralConfig()).inputs
