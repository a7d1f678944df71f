"""optimum-cli on a sample folder: `python -m benchmarks.peer SAMPLES export openvino ...`.

Its compression is stock. The folder stands in for the download of `--dataset`, and `allow_smolvlm` lets it run on the
Idefics3 family at all.
"""

import sys
from pathlib import Path

import torch
from optimum.commands import optimum_cli
from optimum.exporters.openvino import model_configs
from optimum.intel.openvino.modeling_visual_language import OVVisionEmbedding
from optimum.intel.openvino.quantization import OVCalibrationDatasetBuilder

from benchmarks.sample_folders import read_folder


def allow_smolvlm() -> None:
    """optimum-intel 2.4 refuses the family under transformers 5, and gives its tiles shifted patch positions."""
    for config in (model_configs.Idefics3OpenVINOConfig, model_configs.SmolVLMOpenVINOConfig):
        config.MAX_TRANSFORMERS_VERSION = None
    forward = OVVisionEmbedding.forward

    def with_right_positions(self: OVVisionEmbedding, pixel_values: torch.Tensor, **inputs: torch.Tensor) -> object:
        if (shifted := inputs.get("patch_position_ids")) is not None:  # Tiles are whole, so patches just count up.
            inputs["patch_position_ids"] = torch.arange(shifted.shape[1]).repeat(len(shifted), 1)
        return forward(self, pixel_values, **inputs)

    OVVisionEmbedding.forward = with_right_positions


if __name__ == "__main__":
    allow_smolvlm()
    rows = read_folder(Path(sys.argv.pop(1)))
    OVCalibrationDatasetBuilder.load_dataset = lambda *_, **__: rows
    optimum_cli.main()
