"""Each model calibrated on each kind of sample, and its KL as served on each kind, beside plain rounding's.

    python benchmarks/traffic.py --photos CALIBRATION EVALUATION --pages CALIBRATION EVALUATION [MODEL ...]

Every bundle is scored on the same samples, the first of each evaluation set. A bundle that is already in the work
folder is not made again.
"""

import argparse
import shutil
from itertools import islice
from pathlib import Path

import nncf
import openvino as ov
import torch

import vlmfarm
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.settings import load_settings
from vlmfarm_engine.models.divergence import compare_logits
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.samples.sets import read_set
from vlmfarm_engine.stages.export.stage import ExportRunner, export
from vlmfarm_engine.stages.fetch.model import resolve_model
from vlmfarm_engine.stages.verify.float_answers import FloatAnswers
from vlmfarm_engine.stages.verify.runaways import without_final_loop
from vlmfarm_engine.system.cache import Cache

MODELS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "ibm-granite/granite-docling-258M",
)
GROUP_SIZE = 64
SCORED_SAMPLES = {"photos": 8, "pages": 4}


def round_plainly(float_export: Path, like: Path, out_dir: Path) -> None:
    """The bundle `like`, with a language model that NNCF has rounded without data."""
    shutil.copytree(like, out_dir, ignore=shutil.ignore_patterns("paged", "manifest.json", "*language_model.*"))
    graph = core.read_model(float_export / LANGUAGE_GRAPH)
    graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=GROUP_SIZE)
    ov.save_model(graph, out_dir / LANGUAGE_GRAPH, compress_to_fp16=False)


@torch.no_grad()
def score(model: str, bundles: dict[str, Path], sets: dict[str, str]) -> None:
    settings = load_settings()
    places = {"out_dir": Path(), "scratch_dir": settings.scratch_dir, "cache_dir": settings.cache_dir}
    request = EngineRequest(spec={"model": model}, cache_limit=settings.cache_limit, **places)
    with Cache(request.cache_dir, request.cache_limit) as cache:
        resolved = resolve_model(request, cache)
        family = open_family(resolved.checkpoint())
        if not bundles["rounding"].exists():
            with ExportRunner(resolved, cache) as runner:
                exported = export(family.folder, request.spec.quantization, runner, cache)
            round_plainly(exported.float_dir, bundles["builtin"], bundles["rounding"])
        answers = FloatAnswers(FloatModel(family, resolved.digest, cache, request.scratch_dir), family)
        samples = {
            kind: list(islice(read_set(sets[kind], request, cache, [], in_file_order=True).samples, n))
            for kind, n in SCORED_SAMPLES.items()
        }
        answers.prepare([sample for own in samples.values() for sample in own])
        for kind, own in samples.items():
            expected = [answers.logits(sample, without_final_loop(answers.reply(sample))) for sample in own]
            for name, bundle in bundles.items():
                runner, total = PagedRunner(open_family(bundle), cache, converted_decoder), 0.0
                for sample, logits in zip(own, expected, strict=True):
                    (actual,) = runner.logits([runner.embed(sample)], [answers.tokens(sample)[: len(logits)]])
                    total += compare_logits(logits, actual)[0]
                tokens = sum(map(len, expected))
                print(f"{model}, {name}, scored on {kind}: KL {total / tokens:.4f} over {tokens} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    for kind in SCORED_SAMPLES:
        parser.add_argument(f"--{kind}", nargs=2, required=True, metavar=("CALIBRATION", "EVALUATION"))
    parser.add_argument("--work", type=Path, default=Path("benchmark-work/traffic"))
    options = parser.parse_args()
    datasets = {"photos": options.photos[0], "pages": options.pages[0], "builtin": "builtin"}
    for model in options.models:
        bundles = {name: options.work / Path(model).name / name for name in (*datasets, "rounding")}
        for name, dataset in datasets.items():
            if not bundles[name].exists():
                vlmfarm.compress(model, bundles[name], dataset=dataset)
        score(model, bundles, {"photos": options.photos[1], "pages": options.pages[1]})


if __name__ == "__main__":
    main()
