"""Runs the yardstick's peer script, given first, on SmolVLM2 too. optimum-intel refuses it past transformers 4.57."""

import runpy
import sys
from pathlib import Path

from optimum.exporters.openvino.model_configs import SmolVLMOpenVINOConfig

SmolVLMOpenVINOConfig.MAX_TRANSFORMERS_VERSION = None
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
