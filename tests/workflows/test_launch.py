"""The one line, in scripts that start as a user's do."""

import os
import socket
import subprocess
import sys
import sysconfig
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ONE_LINE = """
import copy, sys, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024))
reference, x = copy.deepcopy(model), torch.randn(4, 1024)
assert "fxshard" not in sys.modules
for each, run in ((model, torch.compile(model, backend="fxshard")), (reference, reference)):
    optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        run(x).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(model[0].weight.full_tensor(), reference[0].weight)
share = model[0].weight.to_local().numel() / model[0].weight.numel()
print(f"holds {share} from {sys.modules['fxshard'].__file__}\\n", end="")
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(python, script, folder, *flags, arguments=(), ranks=2):
    (folder / "script.py").write_text(script)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = (python, "-m", "torch.distributed.run", *rendezvous, *flags, f"--nproc-per-node={ranks}")
    return run(*launcher, "script.py", *arguments, cwd=folder)


def run_one_line(python, folder):
    output = torchrun(python, ONE_LINE, folder)
    assert output.count("holds 0.5 from") == 2
    return output


@pytest.mark.core
def test_the_one_line_needs_no_import_and_no_process_group(tmp_path):
    run_one_line(sys.executable, tmp_path)


TWO_NODES = """
import torch, fxshard

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024))
x = torch.randn(64, 1024)

def step(run):
    y = run(x)
    return y.detach(), *torch.autograd.grad(y.square().sum(), model[0].weight)

expected = step(model)
y, gradient = step(torch.compile(model, backend="fxshard", options={"fuse": False, "hardware": "cpu"}))
torch.testing.assert_close((y, gradient.full_tensor()), expected, rtol=1e-4, atol=1e-4)
print(f"{dict(fxshard.last_plan().mesh)} holds {gradient.to_local().numel() / gradient.numel()}\\n", end="")
"""


@pytest.mark.slow
def test_two_nodes_make_a_mesh_of_two_axes(tmp_path):
    (tmp_path / "script.py").write_text(TWO_NODES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [
            "--nnodes=2",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]

    def node(number):
        launcher = (sys.executable, "-m", "torch.distributed.run")
        return run(*launcher, *flags, f"--node-rank={number}", "script.py", cwd=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert [output.count("{'host': 2, 'rank': 2} holds 0.25") for output in pool.map(node, range(2))] == [2, 2]


def test_importing_changes_no_setting_of_torch(tmp_path):
    script = """
import torch, torch._dynamo, torch._inductor.config, torch._functorch.config
def settings():
    configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config)
    return [repr(c.get_config_copy()) for c in configs], torch.get_num_threads(), torch.get_rng_state().tolist()
before = settings()
import fxshard.backend
print(settings() == before, torch.distributed.is_initialized())
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path).split() == ["True", "False"]


@pytest.mark.slow
def test_the_first_graph_of_a_process_can_be_a_fused_convolution_with_pooling(tmp_path):
    script = """
import torch
model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8)
runs = (torch.compile(model, backend="fxshard"), model)
results = [(y := run(x), torch.autograd.grad(y.sin().sum(), model[0].weight)) for run in runs]
torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
print(results[0][0].is_contiguous())
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path).split() == ["True"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    """Installs the last commit. The new environment borrows only the dependencies from this one."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"fxshard"}
        assert "fxshard/kernels/keyed_uniform.py" in names
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    own = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip())
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "fxshard" not in entry.name and not (own / entry.name).exists():
            os.symlink(entry, own / entry.name)
    assert str(own / "fxshard") in run_one_line(python, tmp_path)
