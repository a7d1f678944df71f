"""Stock runtimes on the families that the shared tests cannot give to GenAI, or give only to GenAI."""

import numpy as np
import openvino as ov
import openvino_genai
import pytest
import torch
from optimum.intel import OVModelForVisualCausalLM
from transformers import dynamic_module_utils

from tests.support.checkpoints import float_export
from tests.support.oracles import Blotches
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.samples.sample import Sample

WIDE = Sample([Blotches(310, 100), "What is in this picture?"])


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5_moe", "mistral3", "internvl", "phi3_v", "muse_glimmer"])
def test_optimum_intel_gives_our_tokens(name, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    model = GraphModel(open_family(float_export(name)), EXACT)
    (answer,) = model.answer([model.embed(WIDE)], 6)
    stock = OVModelForVisualCausalLM.from_pretrained(model.family.folder, trust_remote_code=True, ov_config=dict(EXACT))
    inputs = model.family.prompter.encode(WIDE)
    if name == "phi3_v":  # as the published processor gives them
        inputs |= {
            "pixel_values": torch.stack(inputs["pixel_values"]),
            "image_sizes": 336 * torch.tensor(inputs.pop("grids")),
        }
    if name == "internvl":
        stock.config.img_context_token_id = model.family.prompter.image_token_id
        inputs |= {"num_beams": 1, "num_return_sequences": 1}  # It sets no defaults for this family.

    tokens = stock.generate(**{"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs, max_new_tokens=6)

    assert tokens[0, -6:].tolist() == answer


def test_genai_still_swaps_the_rows_and_columns_of_phi_3s_crops():
    """Once this fails, GenAI can be named as serving the family."""
    family = open_family(float_export("phi3_v"))
    pipeline = openvino_genai.VLMPipeline(family.folder, "CPU")

    def lengths(size):
        sample = Sample([Blotches(*size), "What?"])
        result = pipeline.generate("What?", images=[ov.Tensor(np.array(sample.pictures[0].open()))], max_new_tokens=1)
        return family.prompter.encode(sample)["input_ids"].shape[1], result.perf_metrics.get_num_input_tokens()

    square, wide, tall = map(lengths, [(100, 100), (300, 100), (100, 300)])
    assert square[0] == square[1]
    assert wide == tall[::-1] != tall
