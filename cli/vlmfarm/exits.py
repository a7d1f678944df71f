"""What the exit code tells a script."""

from enum import IntEnum

from vlmfarm_core.errors import ErrorCode


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    QUALITY = 3
    UNAVAILABLE = 4
    DENIED = 5
    CANCELLED = 6


_EXITS = {
    ErrorCode.INVALID_REQUEST: Exit.BAD_INPUT,
    ErrorCode.SOURCE_NOT_ALLOWED: Exit.BAD_INPUT,
    ErrorCode.MODEL_NOT_FOUND: Exit.BAD_INPUT,
    ErrorCode.MODEL_GATED: Exit.BAD_INPUT,
    ErrorCode.UNSUPPORTED_MODEL: Exit.BAD_INPUT,
    ErrorCode.INVALID_MODEL: Exit.BAD_INPUT,
    ErrorCode.INVALID_DATASET: Exit.BAD_INPUT,
    ErrorCode.NOT_FOUND: Exit.BAD_INPUT,
    ErrorCode.FARM_UNREACHABLE: Exit.UNAVAILABLE,
    ErrorCode.QUEUE_FULL: Exit.UNAVAILABLE,
    ErrorCode.QUOTA_EXCEEDED: Exit.DENIED,
    ErrorCode.STORAGE_UNAVAILABLE: Exit.UNAVAILABLE,
    ErrorCode.UNAUTHORIZED: Exit.DENIED,
    ErrorCode.FORBIDDEN: Exit.DENIED,
    ErrorCode.VERIFICATION_FAILED: Exit.QUALITY,
    ErrorCode.QUALITY_NOT_MET: Exit.QUALITY,
}


def exit_for(code: ErrorCode) -> Exit:
    return _EXITS.get(code, Exit.FAILED)
