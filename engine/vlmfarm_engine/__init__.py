"""A checkpoint goes in and a verified bundle comes out. Start reading at `pipeline/job.py`."""

from vlmfarm_core.telemetry import opt_out_of_telemetry
from vlmfarm_engine.compat.quiet import silence_false_alarms

opt_out_of_telemetry()
silence_false_alarms()
