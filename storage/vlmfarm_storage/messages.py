"""The work that a transaction asks for. Its messages go to the broker once it has committed."""

from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy.orm import Session


class Task(StrEnum):
    SIZE = "vlmfarm.size"
    """Estimates a queued job, unless that is done, and offers it to the workers that have room."""
    COMPRESS = "vlmfarm.compress"
    DELIVER = "vlmfarm.deliver"
    SWEEP = "vlmfarm.sweep"


@dataclass(frozen=True)
class TaskMessage:
    task: Task
    subject: str | None = None
    """A job's id, or a delivery's target."""
    delay: float = 0
    worker: str | None = None
    """By default, any worker may take it."""


def send_on_commit(session: Session, message: TaskMessage) -> None:
    if message not in (messages := messages_of(session)):
        messages.append(message)


def messages_of(session: Session) -> list[TaskMessage]:
    messages: list[TaskMessage] = session.info.setdefault("messages", [])
    return messages
