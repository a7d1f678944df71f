"""The HTTP service."""

from importlib.metadata import version

from fastapi import Depends, FastAPI

from vlmfarm_api import artifacts, checkpoints, datasets, events, hooks, jobs, models, operations, problems, results
from vlmfarm_api.access import Access, refuse_other_sites
from vlmfarm_api.event_streams import EventStreams
from vlmfarm_api.web import add_web_pages
from vlmfarm_services.services import Services


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="vlmfarm",
        summary="Compresses vision-language models to verified OpenVINO bundles.",
        version=version("vlmfarm"),
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(refuse_other_sites)],
        responses=problems.DOCUMENTED,
    )
    app.state.services = services
    app.state.access = Access(services)
    app.state.event_streams = EventStreams(services.database, app.state.access, services.settings.max_connections)
    problems.add_problem_handlers(app)
    for routes in (jobs, events, artifacts, results, datasets, checkpoints, models, hooks, operations):
        app.include_router(routes.router)
    add_web_pages(app)
    return app
