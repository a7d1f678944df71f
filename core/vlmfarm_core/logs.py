"""The logs of the API and the workers: a line for each record, with the job's id and no secrets."""

import json
import logging
from datetime import UTC, datetime

from vlmfarm_core.redaction import redact
from vlmfarm_core.settings import Settings

_EXTRAS = ("job_id", "attempt")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact(super().format(record)),
        }
        return json.dumps(line | {name: getattr(record, name) for name in _EXTRAS if hasattr(record, name)})


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        job = f"job {record.job_id}: " if hasattr(record, "job_id") else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {job}{redact(super().format(record))}"


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("vlmfarm_api", "vlmfarm_workers", "vlmfarm_services", "vlmfarm_storage"):
        logging.getLogger(package).setLevel(logging.INFO)
