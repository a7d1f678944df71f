"""The parts that a plain install leaves out."""

from importlib.util import find_spec
from typing import Literal

from vlmfarm_core.errors import ErrorCode, VlmfarmError

Extra = Literal["api", "engine", "worker"]

_API = ("alembic", "boto3", "celery", "fastapi", "sqlalchemy", "uvicorn")
_ENGINE = ("nncf", "openvino", "openvino_genai", "optimum", "torch", "transformers")
_MODULES: dict[Extra, tuple[str, ...]] = {"api": _API, "engine": _ENGINE, "worker": _API + _ENGINE}


def missing_modules(extra: Extra) -> list[str]:
    return [module for module in _MODULES[extra] if find_spec(module) is None]


def require_extra(extra: Extra) -> None:
    if missing := missing_modules(extra):
        raise VlmfarmError(
            ErrorCode.NOT_INSTALLED,
            f"This needs vlmfarm's `{extra}` extra ({', '.join(missing)} not found). "
            f'In a clone of vlmfarm, run: pip install ".[{extra}]"',
        )
