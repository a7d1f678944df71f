"""Whole jobs in this process, on stand-in checkpoints."""

import shutil
import uuid

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import checkpoint, float_export
from tests.support.inputs import engine_request
from vlmfarm_engine.pipeline.run import run as run_engine
from vlmfarm_engine.stages.export import float_export as exporting


def run_job(folder, model, *, listener=lambda event: None, quality=None, progress_url=None, **quantization):
    """Gives the bundle and its manifest. Jobs in one folder share a cache."""
    spec = {"model": str(model), "quantization": {"num_samples": 6, **quantization}, "quality": quality or {}}
    request = engine_request(folder, spec, progress_url=progress_url)
    request.out_dir = folder / f"bundle-{uuid.uuid4().hex[:8]}"
    return request.out_dir, run_engine(request, listener)


def reuse_traced_graphs(monkeypatch, name):
    """Jobs then get the graphs of `float_export(name)`, since tracing takes much of a small job's time."""
    exported = float_export(name)

    def copy_graphs(_, out_dir):
        for path in [exported / "config.json", *exported.glob("openvino_*_model.*")]:
            shutil.copyfile(path, out_dir / path.name)

    monkeypatch.setattr(exporting, "_trace_graphs", copy_graphs)


def changed_checkpoint(name, folder, change):
    """A copy whose tensors `change(find)` has altered in place, where `find(suffix)` gives those of the decoder."""
    folder = shutil.copytree(checkpoint(name), folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(lambda suffix: [tensors[key] for key in sorted(tensors) if key.endswith(suffix) and "vis" not in key])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def weights_of(manifest):
    return {file.path: file.sha256 for file in manifest.files if file.path.endswith("_model.bin")}
