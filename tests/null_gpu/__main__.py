"""Runs a command on the null GPU. This Python must have a CUDA 13 build of torch, and Linux a C++ compiler."""

import argparse
import contextlib
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE, SITE = Path(__file__).resolve().parent, Path(sysconfig.get_path("purelib"))
SOURCES = [HERE / "cuda.cpp", HERE / "nccl.cpp", HERE / "races.cpp"]
INCLUDES = [f"-I{SITE / name / 'include'}" for name in ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")]
STUBBED = re.compile(r"(__cudaGet|cuda[A-Z]|cu[A-Z]|nccl|cublas)\w+")
LEFT_REAL = re.compile(r"cuFile|\w*(GetError(String|Name)|GetVersion)$")


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def functions_called():
    """By torch's libraries, and all of the driver's, which Triton and torch also look up by name."""
    linked = re.findall(r" U (\w+)", output_of("nm", "--dynamic", "--undefined-only", *SITE.glob("torch/lib/*.so")))
    header = output_of("c++", "-E", "-P", "-x", "c++", SITE / "nvidia/cu13/include/cuda.h")
    names = {*linked, *re.findall(r"CUresult +(cu\w+)", header)}
    return {name for name in names if STUBBED.fullmatch(name) and not LEFT_REAL.match(name)}


def default_body(name):
    """For a function that the sources leave out. Real libraries that ask for the driver's inner tables are refused."""
    if re.match("cuGetExportTable|cuGetProcAddress", name):
        return "return 500;"  # CUDA_ERROR_NOT_FOUND
    return "null_gpu_count_product(); " * bool(re.search("[gG]emm|gemv|LtMatmul$", name)) + "return 0;"


def build(folder):
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    for source, target in zip(SOURCES, objects, strict=True):
        output_of("c++", "-std=c++17", "-O1", "-fPIC", *INCLUDES, "-c", source, "-o", target)
    written = set(re.findall(r" T (\w+)", output_of("nm", *objects)))
    defaults = [f"int {name}() {{ {default_body(name)} }}" for name in sorted(functions_called() - written)]
    (folder / "defaults.cpp").write_text("\n".join(['extern "C" {', "void null_gpu_count_product();", *defaults, "}"]))
    library = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
    output_of("c++", *library, *objects, folder / "defaults.cpp")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    (metadata := folder / "null_gpu-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: null_gpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nnull_gpu = tests.null_gpu:attach\n")


def built():
    """The folder with the library for these sources."""
    text = b"".join(path.read_bytes() for path in [*SOURCES, HERE / "stubs.h", Path(__file__)])
    folder = Path(sys.prefix, "null_gpu", hashlib.sha256(text).hexdigest()[:16])
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        build(scratch := Path(tempfile.mkdtemp(dir=folder.parent)))
        with contextlib.suppress(OSError):  # Another process was faster.
            scratch.rename(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="compute values, slowly")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a command, such as: torchrun --nproc-per-node 2 train.py")
    if not (SITE / "nvidia/cu13/include/cuda.h").exists():
        parser.error(f"{sys.prefix} has no CUDA 13 build of torch. `scripts/environment 2.14.1` makes one that has.")
    folder, mode = built(), "interpret" if arguments.interpret else "null"

    def ahead(name, *paths):
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    caches = Path(os.environ.get("NULL_GPU_CACHES", folder), mode)
    settings = {
        "NULL_GPU": mode,
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": ahead("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": ahead("PYTHONPATH", folder, HERE.parent.parent),
        "PATH": ahead("PATH", Path(sys.executable).parent),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": str(int(arguments.interpret)),
        "GLOO_SOCKET_IFNAME": "lo",
        # What is tuned or measured here must never serve a real H100.
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "XDG_CACHE_HOME": str(caches),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
    }
    os.execvpe(arguments.command[0], arguments.command, os.environ | settings)


if __name__ == "__main__":
    main()
