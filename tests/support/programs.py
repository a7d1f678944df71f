"""Finds a server's program on PATH, or installs it from conda-forge into .services/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

INSTALLS = Path(__file__).parents[2] / ".services"
SHARED_INSTALLS = Path("/var/cache/vlmfarm-services")
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
INSTALLERS = ("micromamba", "mamba", "conda")


class UnavailableError(Exception):
    """Says which program cannot be had, and why."""


def find_program(package, *names):
    """The path of the first of `names` that is on PATH; else that of `names[0]` from the conda-forge `package`."""
    for name in names:
        if (found := shutil.which(name)) and _reachable(package, found):
            return Path(found).resolve()
    installs = INSTALLS if _reachable(package, INSTALLS.parent) else SHARED_INSTALLS
    prefix = installs / package
    installs.mkdir(exist_ok=True)
    with FileLock(installs / "lock"):
        if not (prefix / "installed").exists():
            _install(package, prefix, names[0])
    return prefix / "bin" / names[0]


def _reachable(package, path):
    """Under root, PostgreSQL runs as another user, who may be unable to enter the checkout."""
    if package != "postgresql" or os.geteuid() != 0:
        return True
    return subprocess.run(["test", "-x", path], **NOBODY).returncode == 0


def _install(package, prefix, name):
    installer = next(filter(shutil.which, INSTALLERS), None)
    if installer is None:
        raise UnavailableError(f"{name} is not on PATH, nor is any of {', '.join(INSTALLERS)} to install {package}")
    shutil.rmtree(prefix, ignore_errors=True)
    command = [installer, "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", package]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UnavailableError(f"{installer} could not install {package}: {(result.stdout + result.stderr)[-2000:]}")
    (prefix / "installed").touch()


def program_or_skip(package, *names):
    """For tests: a program that cannot be had is a skip that says why, and in CI a failure."""

    try:
        return find_program(package, *names)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
