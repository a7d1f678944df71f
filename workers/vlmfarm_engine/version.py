"""A version that nobody has to remember to raise."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

import vlmfarm_core
from vlmfarm_engine.cache import content_key

_LIBRARIES = (
    "nncf",
    "numba",
    "numpy",
    "openvino",
    "openvino-genai",
    "openvino-tokenizers",
    "optimum",
    "optimum-intel",
    "pillow",
    "scikit-image",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
)


@cache
def engine_version() -> str:
    """Changes with the engine's code and with any library that can change a bundle."""
    packages = [Path(__file__).parent, Path(vlmfarm_core.__file__).parent]
    return content_key([code_digest(package) for package in packages], library_versions())


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("vlmfarm", *_LIBRARIES)}


def code_digest(package: Path) -> str:
    files = (path for path in package.rglob("*") if "__pycache__" not in path.parts and path.is_file())
    return content_key(
        {str(path.relative_to(package)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    )
