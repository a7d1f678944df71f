"""What a finished job prints: where the bundle is, its size and its quality."""

import textwrap
from collections import Counter
from textwrap import shorten

from rich.filesize import decimal
from rich.text import Text

from vlmfarm.terminal.text import clock, duration, err, out, print_fields, print_note, print_table, printable
from vlmfarm_core.inspection import SetListing
from vlmfarm_core.jobs import FeedEntry, Job
from vlmfarm_core.manifest import Evaluation, Manifest, Quality

_SHOWN_CHARACTERS = 400


def print_bundle(manifest: Manifest, location: str, *, is_shared: bool = False) -> None:
    passed = sum(check.passed for check in manifest.checks)
    print_fields(
        [
            ("Bundle", location),
            ("Size", f"{decimal(manifest.size)}, from {decimal(manifest.source.weights_size)} of weights"),
            *_quality_fields(manifest.quality),
            ("Speed", _speed(manifest)),
            ("Checks", f"{passed} of {len(manifest.checks)} passed"),
            ("Time", None if is_shared else duration(sum(manifest.timings.values()))),
        ]
    )


def print_comparison(jobs: list[Job]) -> None:
    """A row for each job of a batch. Sets of scored samples get numbers, since figures compare only within one."""
    header = [
        "JOB",
        "NAME",
        "VERDICT",
        "SIZE",
        "KL",
        "ACCURACY (FLOAT)",
        "FIRST TOKEN",
        "TOKENS/S",
        "SCORED ON",
        "RECIPE",
    ]
    sets: dict[tuple[object, ...], int] = {}
    rows = []
    for job in jobs:
        figures = [job.error.code if job.error else job.status, *[""] * 6]
        if manifest := job.result and job.result.manifest:
            quality, speed = manifest.quality, manifest.speed
            number = sets.setdefault((manifest.source.revision, quality.digest), len(sets) + 1)
            figures = [
                quality.verdict or "none",
                decimal(manifest.size),
                f"{quality.kl:.3g} ± {quality.kl_error:.2g}",
                f"{quality.accuracy.bundle:.1%} ({quality.accuracy.float_model:.1%})" if quality.accuracy else "-",
                f"{speed.first_token_seconds:.2f} s" if speed else "-",
                f"{speed.tokens_per_second:.1f}" if speed and speed.tokens_per_second else "-",
                f"set {number}: {quality.samples} samples",
            ]
        rows.append([job.id, job.name or job.model, *figures, _recipe(job)])
    print_table(header, rows)
    if len(sets) > 1:
        err.print("Quality compares only within one set: the others have other samples or another model.")


def print_models(entries: list[FeedEntry]) -> None:
    if not entries:
        err.print("No published models.")
        return
    print_table(
        ["CURSOR", "NAME", "VERSION", "VERDICT", "SIZE", "PUBLISHED", "JOB", "URI"],
        (
            [
                e.cursor,
                e.name,
                str(e.version),
                e.quality.verdict or "none",
                decimal(e.size),
                clock(e.published_at),
                e.lineage.job_id,
                e.uri,
            ]
            for e in entries
        ),
    )


def _recipe(job: Job) -> str:
    """The options that the job named."""
    sections = (job.spec.get(section) for section in ("quantization", "quality"))
    options = [item for section in sections if isinstance(section, dict) for item in section.items()]
    return ", ".join(f"{name} {value}" for name, value in options if name != "dataset") or "default"


def _speed(manifest: Manifest) -> str | None:
    if (speed := manifest.speed) is None:
        return None
    then = f", then {speed.tokens_per_second:.1f} tokens a second" if speed.tokens_per_second else ""
    return f"first token in {speed.first_token_seconds:.2f} s{' with a picture' if speed.pictures else ''}{then}"


def print_evaluation(evaluation: Evaluation) -> None:
    print_fields([("Model", evaluation.model), *_quality_fields(evaluation.quality)])
    worst = evaluation.examples[0]
    if worst.answer != worst.float_answer:
        print("\nThe answer that differs most:")
        texts = {"Question": worst.question, "Float": worst.float_answer, "Bundle": worst.answer}
        print_fields((label, shorten(text, _SHOWN_CHARACTERS)) for label, text in texts.items())


def _quality_fields(quality: Quality) -> list[tuple[str, object]]:
    verdict = f"{quality.verdict or 'none'}. {quality.in_words}"
    figures = (
        f"KL {quality.kl:.3g} ± {quality.kl_error:.2g} from the float model, top-1 agreement {quality.top1:.1%}, "
        f"on {quality.scored_on}"
    )
    answers = None if quality.agreement is None else f"keep {quality.agreement:.1%} of the float model's words"
    if quality.runaways:
        answers = f"{answers}; {quality.runaways} of {quality.samples} loop or never end where the float model's do not"
    return [("Verdict", verdict), ("Accuracy", quality.accuracy), ("Quality", figures), ("Answers", answers)]


def print_samples(listing: SetListing) -> None:
    for sample in listing.samples:
        out.print(Text(printable(f"{sample.place} ({sample.use})"), "bold"))
        for turn in sample.turns:
            parts = (p if isinstance(p, str) else f"[picture {p.width}x{p.height}]" for p in turn.content)
            out.print(f"  {turn.role:<10} {_one_line(''.join(parts))}")
        for label in sample.labels:
            out.print(f"  {'label':<10} {_one_line(label)}")
    uses = Counter(sample.use for sample in listing.samples)
    labelled = sum(bool(sample.labels) for sample in listing.samples)
    chosen = f"{uses['calibration']} for calibration and {uses['checks']} for the checks; {labelled} have labels"
    out.print()
    print_fields([("Rows", listing.rows and f"{listing.rows:,}"), ("Chosen", chosen), ("Digest", listing.digest)])
    for notice in listing.notices:
        print_note("Note", notice, "yellow")


def _one_line(text: str) -> str:
    return printable(textwrap.shorten(text[:1000], 200, placeholder=" ..."))
