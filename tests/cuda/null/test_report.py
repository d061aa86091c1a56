"""`scripts/gpu-report`, so that it does not fail on its first real use."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.workflows.test_launch import ROOT

SECTIONS = ("## Machine", "## 1. Kernels", "## 2. Several ranks", "## 3. Steps")


def start(folder, *flags):
    settings = {"cwd": folder, "env": os.environ | {"PYTHON": sys.executable}, "text": True}
    return subprocess.Popen(
        [ROOT / "scripts/gpu-report", *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **settings
    )


def report(folder, *flags):
    process = start(folder, "--minutes=30", *flags)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    text = (folder / "gpu-report.md").read_text()
    assert all(section in text for section in SECTIONS) and "The null GPU" in text and "Nothing failed." in text
    assert "| 2 | nccl | autocast, CUDA graphs | no values" in text
    assert all(
        f"| {step} | {backend} |" in text for step in ("training", "decoding") for backend in ("fxshard", "inductor")
    )
    return text


@pytest.mark.slow
def test_it_runs_to_its_end_on_small_sizes(tmp_path):
    report(tmp_path, "--small", "--ranks=2")


@pytest.mark.slow
def test_it_runs_to_its_end_at_full_size(tmp_path):
    assert "| 4 | nccl | autocast, stages | no values" in report(tmp_path)


def test_a_run_that_is_cut_short_keeps_what_it_has(tmp_path):
    process, path = start(tmp_path, "--small"), tmp_path / "gpu-report.md"
    while process.poll() is None and not (path.exists() and SECTIONS[1] in path.read_text()):
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert "| torch | 2." in path.read_text() and "The run was cut short here." in path.read_text()
