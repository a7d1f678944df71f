"""Small stand-ins for real checkpoints: their file layout, config keys and tensor names, with seeded weights."""

import hashlib
import tempfile
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock

# Each builder is `build(out_dir, sizes)`, with the `Sizes` of parts.py.
BUILDERS = {
    "llava": "llava:build",
    "llava_next": "llava:build_next",
    "qwen2_vl": "qwen_vl:build_2",
    "qwen2_5_vl": "qwen_vl:build_2_5",
    "qwen3_vl": "qwen_vl:build_3",
    "qwen3_5": "qwen_vl:build_3_5",
    "qwen3_5_moe": "qwen_vl:build_3_5_moe",
    "gemma3": "gemma:build_3",
    "gemma4": "gemma:build_4",
    "gemma4_moe": "gemma:build_4_moe",
    "mistral3": "mistral3:build",
    "internvl": "internvl:build",
    "smolvlm": "smolvlm:build",
    "smolvlm2": "smolvlm:build_second",
    "nanollava": "nanollava:build",
    "minicpmv": "minicpmv:build",
    "minicpmv4": "minicpmv:build_4",
    "phi3_v": "phi3_v:build",
    "got_ocr2": "general:build_got_ocr2",
    "muse_glimmer": "general:build_muse_glimmer",
    "llava_phi3": "llava:build_phi3",
    "hunyuan_vl": "hunyuan_vl:build",
    "hunyuan_vl_nested": "hunyuan_vl:build_nested",
}
NAMES = tuple(BUILDERS)


def build(name, out_dir, **sizes):
    """Write a new checkpoint. `sizes` are fields of `parts.Sizes`.

    Its answers never end. A random model would end by chance, where a rounded one does not, and whether that job is
    then repaired would depend on the CPU.
    """
    from tests.support.checkpoints.parts import Sizes
    from vlmfarm_engine.models.families.base.family import open_family

    out_dir = Path(out_dir)
    out_dir.mkdir(parents=True, exist_ok=True)
    builder = resolve_name(f"{__name__}.{BUILDERS[name]}")
    builder(out_dir, Sizes(**sizes))
    builder(out_dir, Sizes(**sizes, unlikely_tokens=tuple(open_family(out_dir).prompter.end_tokens)))
    return out_dir


def checkpoint(name):
    """A checkpoint of the default sizes, shared by all tests: copy it before changing it."""
    code = _digest(sorted(Path(__file__).parent.glob("*.py")))
    return cached(f"{name}-{code}", lambda out_dir: build(name, out_dir))


def float_export(name):
    """The float export of `checkpoint(name)`, shared in the same way."""
    from vlmfarm_engine.models.families import check_supported, read_model_config
    from vlmfarm_engine.stages.export.float_export import export_float
    from vlmfarm_engine.system.versions import code_version

    source = checkpoint(name)
    spec = check_supported(read_model_config(source))
    code = code_version(export_float.__module__, spec.module)[:12]
    return cached(f"{source.name}-export-{code}", lambda out_dir: export_float(source, out_dir))


def cached(key, make):
    """The folder that `make(folder)` fills, made once for all test processes. The key must name all that decides it."""
    root = Path(__file__).parents[3] / ".pytest_cache" / "checkpoints"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{key}.lock"):
        if not (root / key).exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                make(Path(scratch) / key)
                (Path(scratch) / key).rename(root / key)
    return root / key


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
