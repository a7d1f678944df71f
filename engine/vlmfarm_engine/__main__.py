"""`python -m vlmfarm_engine REQUEST.json`: events as JSON lines on standard output, the log on standard error."""

import sys
from pathlib import Path

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.progress import EngineEvent, Failure
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.pipeline.run import run
from vlmfarm_engine.system.own_process import claim_stdout, tune_process


def main() -> int:
    events = claim_stdout()
    tune_process()

    def emit(event: EngineEvent) -> None:
        events.write(event.model_dump_json() + "\n")
        events.flush()

    try:
        run(EngineRequest.model_validate_json(Path(sys.argv[1]).read_bytes()), emit)
    except VlmfarmError as error:
        emit(Failure(code=error.code, message=error.message, wait_seconds=error.wait_seconds))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
