"""Photos and fonts come from installed packages, so that every machine draws the same."""

from importlib.util import find_spec
from pathlib import Path

DISTRIBUTIONS = ("matplotlib", "matplotlib-fontja", "pillow", "scikit-image")


def installed_file(name: str) -> Path:
    """`name` is `package/path`. The package is not imported, which would be slow."""
    package, _, inner = name.partition("/")
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The built-in samples need {package}.", name=package)
    return Path(spec.origin).parent / inner
