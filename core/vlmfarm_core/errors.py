"""The errors that users see."""

import errno
import os
from enum import StrEnum

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ErrorCode(StrEnum):
    INVALID_REQUEST = "invalid_request"
    SOURCE_NOT_ALLOWED = "source_not_allowed"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_GATED = "model_gated"
    UNSUPPORTED_MODEL = "unsupported_model"
    INVALID_MODEL = "invalid_model"
    INVALID_DATASET = "invalid_dataset"
    INVALID_BUNDLE = "invalid_bundle"
    EXPORT_FAILED = "export_failed"
    VERIFICATION_FAILED = "verification_failed"
    QUALITY_NOT_MET = "quality_not_met"
    DISK_FULL = "disk_full"
    OUT_OF_MEMORY = "out_of_memory"
    STORAGE_UNAVAILABLE = "storage_unavailable"
    WORKER_LOST = "worker_lost"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    NOT_INSTALLED = "not_installed"
    FARM_UNREACHABLE = "farm_unreachable"
    ENGINE_CRASHED = "engine_crashed"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    QUEUE_FULL = "queue_full"
    QUOTA_EXCEEDED = "quota_exceeded"
    INTERNAL = "internal"


class VlmfarmError(Exception):
    """A failure whose message names its cause, and is shown without a traceback.

    `wait_seconds` is the least pause after which another try can succeed.
    """

    def __init__(self, code: ErrorCode, message: str, wait_seconds: float = 0) -> None:
        super().__init__(code, message, wait_seconds)
        self.code = code
        self.message = encodable(message)
        self.wait_seconds = wait_seconds

    def __str__(self) -> str:
        return self.message


def encodable(text: str) -> str:
    """A file name that is not UTF-8 holds surrogates, which no JSON or database takes."""
    return text.encode(errors="replace").decode()


def is_outage(error: BaseException) -> bool:
    return isinstance(error, VlmfarmError) and error.code == ErrorCode.STORAGE_UNAVAILABLE


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _DISK_FULL
    # Native libraries raise their own types, with the system's words inside. OpenVINO gives a failed write no cause.
    return any(words in str(error) for words in (*map(os.strerror, _DISK_FULL), "iostream error"))
