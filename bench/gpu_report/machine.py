"""The GPU and the versions that the report is for."""

from __future__ import annotations

import datetime
import os
import platform

import torch

from bench.gpu_report import rows


def main() -> None:
    path = rows.parser().parse_args().rows
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU.")
    import triton

    gpu, stand_in = torch.cuda.get_device_properties(0), os.environ.get("NULL_GPU")
    facts = {
        "Date": datetime.date.today(),
        "GPU": f"The null GPU ({stand_in}), on which no time means anything" if stand_in else gpu.name,
        "Memory, GB": f"{gpu.total_memory / 1e9:.0f}",
        "torch": torch.__version__,
        "Triton": triton.__version__,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version()[:3])),
        "Python": platform.python_version(),
    }
    for fact in facts.items():
        rows.append(path, *fact)


if __name__ == "__main__":
    main()
