"""A checkpoint goes in and a verified bundle comes out."""

from vlmfarm_core.telemetry import opt_out_of_telemetry

opt_out_of_telemetry()
