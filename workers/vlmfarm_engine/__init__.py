"""A checkpoint goes in and a verified bundle comes out."""

import logging

from vlmfarm_core.telemetry import opt_out_of_telemetry

opt_out_of_telemetry()
# NNCF imports this module, which then warns that there is no GPU.
logging.getLogger("torch.utils.cpp_extension").disabled = True
