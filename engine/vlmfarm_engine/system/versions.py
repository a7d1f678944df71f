"""Versions that nobody has to remember to raise: digests of the code and of the libraries that make a result."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

import vlmfarm_core
from vlmfarm_engine.system.cache import content_key

_ENGINE = Path(__file__).parents[1]
# By the name that is imported: the distributions that decide what that library computes.
_LIBRARIES = {
    "PIL": ("pillow",),
    "nncf": ("nncf",),
    "numba": ("numba",),
    "numpy": ("numpy",),
    "openvino": ("openvino",),
    "openvino_genai": ("openvino-genai",),
    "openvino_tokenizers": ("openvino-tokenizers",),
    "optimum": ("optimum", "optimum-intel"),
    "skimage": ("scikit-image",),
    "torch": ("torch",),
    "transformers": ("transformers", "tokenizers", "torchvision"),
}
# These store results and start processes. They do not decide what a result is.
_NEUTRAL = f"{_ENGINE.name}.system."


@cache
def engine_version() -> str:
    """Changes with any file of the engine and any of its libraries. Whole bundles are cached under it."""
    return content_key(
        [code_digest(package) for package in (_ENGINE, Path(vlmfarm_core.__file__).parent)], library_versions()
    )


@cache
def code_version(*modules: str) -> str:
    """Changes with these modules, with the engine's modules that they import, and with those modules' libraries.

    Comments and docstrings do not count. Nothing is imported to find out.
    """
    digests: dict[str, str] = {}
    libraries: set[str] = set()
    pending = list(modules)
    while pending:
        name = pending.pop()
        libraries.update(_LIBRARIES.get(name.partition(".")[0], ()))
        if name not in digests and not name.startswith(_NEUTRAL) and (file := _source_file(name)):
            digests[name], imports = _read_module(file)
            pending += imports
    return content_key(digests, {name: metadata.version(name) for name in libraries})


def library_versions() -> dict[str, str]:
    names = sorted(name for names in _LIBRARIES.values() for name in names)
    return {name: metadata.version(name) for name in ("vlmfarm", *names)}


def code_digest(package: Path) -> str:
    files = (path for path in package.rglob("*") if "__pycache__" not in path.parts and path.is_file())
    return content_key(
        {str(path.relative_to(package)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    )


def _source_file(name: str) -> Path | None:
    package, *parts = name.split(".")
    if package != _ENGINE.name:
        return None
    path = _ENGINE.joinpath(*parts)
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


@cache
def _read_module(file: Path) -> tuple[str, list[str]]:
    """The digest of its syntax tree, and the names that it imports."""
    tree = ast.parse(file.read_bytes())
    imports: list[str] = []
    for node in ast.walk(tree):
        imports += _imported_names(node)
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return content_key(ast.dump(tree)), imports


def _imported_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module
        yield from (f"{node.module}.{alias.name}" for alias in node.names)  # Some of these are modules too.


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
