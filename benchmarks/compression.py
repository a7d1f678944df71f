"""vlmfarm and optimum-cli in turn, with empty caches: time, peak memory, size and error.

    python -m benchmarks.compression [WORKLOAD ...]

Models are downloaded or built, and samples are drawn, unless you give folders of your own. What is finished in the work
folder is not run again.
"""

import argparse
import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.measure import measure
from benchmarks.sample_folders import labelled_pages, mixed_pictures, read_folder, write_folder
from benchmarks.workloads import RECIPES, WORKLOADS, Workload, tool_of
from vlmfarm_core.telemetry import opt_out_of_telemetry

Result = dict[str, Any]
_DRAWN = {"pictures": (mixed_pictures, 48), "pages": (labelled_pages, 8)}
_CHECKED_ROWS = 32
"""Our checks need rows that did not calibrate. The peer ignores them."""
_COLUMNS = {
    "seconds": ("s", 1, 0),
    "cpu_seconds": ("CPU s", 1, 0),
    "resident": ("resident GB", 1e-9, 1),
    "anonymous": ("unmapped GB", 1e-9, 1),
    "language_model": ("LM MB", 1e-6, 1),
    "kl": ("KL", 1, 4),
    "top1": ("top-1 %", 100, 1),
    "word_error": ("word error %", 100, 2),
    "float_word_error": ("of float %", 100, 2),
    "tokens_per_second": ("tokens/s", 1, 1),
}


@dataclass(frozen=True)
class Bench:
    folder: Path
    workload: Workload

    def prepare(self, own_samples: list[Path] | None) -> None:
        draw, evaluated = _DRAWN[self.workload.kind]
        sets = map(read_folder, own_samples) if own_samples else (draw("calibration"), draw("verification"))
        sizes = {"calibration": self.workload.samples + _CHECKED_ROWS, "evaluation": evaluated}
        for (name, size), rows in zip(sizes.items(), sets, strict=True):
            if not (self.folder / name).exists():
                write_folder(self.folder / name, rows, size)
        if not (self.folder / "model").exists():
            self.workload.write_checkpoint(self.folder / "model")

    def run(self, recipe: str) -> Result:
        record = self.folder / f"{recipe}.json"
        if not record.exists():
            record.write_text(json.dumps(self._compress(recipe)))
        return dict(json.loads(record.read_text()))

    def score(self, recipe: str) -> Result:
        from benchmarks.score import Scorer  # Its libraries would take memory from the timed runs.

        record = self.folder / f"{recipe}.score.json"
        if not record.exists():
            model, samples, reference = (self.folder / name for name in ("model", "evaluation", "reference.pt"))
            scorer = Scorer(model, samples, self.workload.kind == "pages", reference)
            record.write_text(json.dumps(scorer.score(self.folder / recipe)))
        return dict(json.loads(record.read_text()))

    def _compress(self, recipe: str) -> Result:
        bundle, caches, samples = (self.folder / name for name in (recipe, "caches", "calibration"))
        for leftover in (bundle, caches):
            shutil.rmtree(leftover, ignore_errors=True)
        command: list[str | Path] = [sys.executable, "-m"]
        as_int4 = ["--task", "image-text-to-text", "--weight-format", "int4"]
        if (tool := tool_of(recipe)) == "vlmfarm":
            command += ["vlmfarm", "compress", "--dataset", samples, *as_int4]
            command += [] if self.workload.is_trained else ["--max-kl", "1"]
        elif tool == "optimum-cli":
            command += ["benchmarks.peer", samples, "export", "openvino", "--dataset", "textvqa", *as_int4]
        else:
            command += ["benchmarks.autoround", samples]
        command += ["-m", self.folder / "model", "--num-samples", str(self.workload.samples)]
        command += ["--group-size", str(self.workload.group_size)]
        environment = {"VLMFARM_DATA_DIR": str(caches), "NUMBA_CACHE_DIR": str(caches / "numba")}
        usage = measure([*command, *RECIPES[recipe], bundle], self.folder / f"{recipe}.log", environment)
        shutil.rmtree(caches, ignore_errors=True)
        sizes = [file.stat().st_size for file in bundle.glob("openvino_language_model.bin")]
        return asdict(usage) | {
            "timings": json.loads((bundle / "manifest.json").read_text())["timings"] if tool == "vlmfarm" else {},
            **({"language_model": sizes[0]} if sizes else {}),
        }


def show(name: str, results: dict[str, Result]) -> None:
    columns = {key: column for key, column in _COLUMNS.items() if any(key in result for result in results.values())}
    table = Table("recipe", *(title for title, _, _ in columns.values()), title=name)
    for recipe, result in results.items():
        cells = (
            f"{result[key] * unit:.{digits}f}" if key in result else "" for key, (_, unit, digits) in columns.items()
        )
        table.add_row(recipe, *cells)
    Console(width=140).print(table)
    for recipe, result in results.items():
        if result["timings"]:
            print(f"{recipe}: " + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in result["timings"].items()))


def plot(name: str, results: dict[str, Result], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for tool in dict.fromkeys(map(tool_of, results)):
        own = {recipe: result for recipe, result in results.items() if tool_of(recipe) == tool}
        points = sorted((result["seconds"], result["kl"], recipe) for recipe, result in own.items())
        axes.plot(*list(zip(*points, strict=True))[:2], "o-", label=tool)
        for seconds, kl, recipe in points:
            axes.annotate(recipe, (seconds, kl), (0, 8), textcoords="offset points", ha="center")
    axes.margins(0.15)
    axes.set(title=name, xlabel="Seconds, checks included", ylabel="KL from the float model", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["docling", "one-tile"], help=", ".join(WORKLOADS))
    for kind in _DRAWN:
        parser.add_argument(f"--{kind}", type=Path, nargs=2, metavar=("CALIBRATION", "EVALUATION"))
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--recipes", type=lambda text: text.split(","), help=", ".join(RECIPES))
    parser.add_argument("--no-score", action="store_true", help="leave scoring, which is not timed, for a later run")
    options = parser.parse_args()
    opt_out_of_telemetry()
    benches = {name: Bench(options.work.resolve() / name, WORKLOADS[name]) for name in options.workloads}
    timed = {}
    for name, bench in benches.items():
        bench.prepare(getattr(options, bench.workload.kind))
        timed[name] = {recipe: bench.run(recipe) for recipe in options.recipes or bench.workload.recipes}
    for name, results in timed.items():
        if benches[name].workload.is_trained and not options.no_score:
            for recipe, result in results.items():
                result.update(benches[name].score(recipe))
            plot(name, results, benches[name].folder / "kl-against-time.png")
        show(name, results)


if __name__ == "__main__":
    main()
