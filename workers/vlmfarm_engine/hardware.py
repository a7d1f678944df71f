"""What this machine's CPU can do."""

import os

import torch


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities()["cpu_name"])


def multiplies_in_bf16() -> bool:
    """Whether the solver's large products use bf16. `VLMFARM_BF16` set to 1 or 0 overrides the CPU's answer."""
    features = torch.cpu.get_capabilities()
    native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return {"1": True, "0": False}.get(os.environ.get("VLMFARM_BF16", ""), native)
