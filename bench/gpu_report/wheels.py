"""The packages that fxshard needs besides torch, for a machine with no network."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from pathlib import Path

NEEDED = ("highspy", "numpy", "platformdirs", "pydantic", "safetensors", "tqdm")  # Torch brings the others.
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014")


def _pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    if subprocess.run(command).returncode:
        raise SystemExit(f"gpu-report: pip could not {arguments[0]} {', '.join(NEEDED)}. Its message is above.")


def gather(folder: Path, python_version: str, machine: str) -> None:
    platforms = [f"--platform={name}_{machine}" for name in _PLATFORMS]
    _pip("download", "--only-binary=:all:", f"--python-version={python_version}", *platforms, "--dest", folder, *NEEDED)
    print(f"Gathered {len(list(folder.glob('*.whl')))} wheels in {folder}. Take that folder along with this checkout.")


def install_missing(folder: Path, target: Path) -> None:
    """Into `target`, so that the machine's own environment stays as it is."""
    if importlib.util.find_spec("torch") is None:
        raise SystemExit(f"gpu-report: {sys.executable} has no torch. Name a Python that has in $PYTHON.")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        if not any(folder.glob("*.whl")):
            raise SystemExit(
                f"gpu-report: {sys.executable} lacks {', '.join(missing)}, and {folder} has no wheels. Run "
                f"`scripts/gpu-report --gather --python-version {sys.version_info[0]}.{sys.version_info[1]}` where "
                "there is a network, and bring its folder."
            )
        _pip("install", "--no-index", "--no-compile", "--find-links", folder, "--target", target, *missing)
