"""What a finished job prints: where the bundle is, its size and its quality."""

from rich.filesize import decimal

from vlmfarm.terminal.text import duration, print_fields
from vlmfarm_core.manifest import Manifest


def print_bundle(manifest: Manifest, location: str) -> None:
    quality = manifest.quality
    passed = sum(check.passed for check in manifest.checks)
    print_fields(
        [
            ("Bundle", location),
            ("Size", f"{decimal(manifest.size)}, from {decimal(manifest.source.weights_size)} of weights"),
            (
                "Quality",
                f"KL {quality.kl:.3g} ± {quality.kl_error:.2g} from the float model, top-1 agreement "
                f"{quality.top1:.1%}, on {quality.samples} unseen samples",
            ),
            ("Checks", f"{passed} of {len(manifest.checks)} passed"),
            ("Time", duration(sum(manifest.timings.values()))),
        ]
    )
