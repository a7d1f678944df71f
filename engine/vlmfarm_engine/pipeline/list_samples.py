"""`vlmfarm samples`: what a job would read from a set. It loads no model library."""

from vlmfarm_core.inspection import SetListing, ShownPicture, ShownSample, ShownTurn
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.samples.sample import Picture, samples_digest
from vlmfarm_engine.samples.selection import select_samples
from vlmfarm_engine.system.cache import Cache
from vlmfarm_engine.system.errors import resource_errors


def list_samples(request: EngineRequest) -> SetListing:
    with resource_errors(), Cache(request.cache_dir, request.cache_limit) as cache:
        selection = select_samples(request, cache)
        own_checks = selection.verification if selection.verification_name == selection.name else []
        uses = {"calibration": selection.calibration, "checks": own_checks}
        samples = [
            ShownSample(
                use=use,
                place=sample.place or selection.name,
                digest=samples_digest([sample]),
                turns=[ShownTurn(role=turn.role, content=list(map(_shown, turn.content))) for turn in sample.turns],
                labels=list(sample.labels),
            )
            for use, own in uses.items()
            for sample in own
        ]
    return SetListing(
        dataset=selection.name, rows=selection.rows, digest=selection.digest, samples=samples, notices=selection.notices
    )


def _shown(part: str | Picture) -> str | ShownPicture:
    if isinstance(part, str):
        return part
    width, height = part.open().size
    return ShownPicture(width=width, height=height, digest=part.digest)
