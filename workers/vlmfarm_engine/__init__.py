"""A checkpoint goes in and a verified bundle comes out."""

import logging
import os

from vlmfarm_core.telemetry import opt_out_of_telemetry

opt_out_of_telemetry()
# Its warnings about published configs are false alarms that a user can do nothing about.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# NNCF imports this module, which then warns that there is no GPU.
logging.getLogger("torch.utils.cpp_extension").disabled = True
