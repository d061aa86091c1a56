"""Measures all that one GPU can show of fxshard, offline, and writes it to one file as it goes."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

from bench.gpu_report import wheels
from bench.gpu_report.jobs import Job, Report, Section

# The shares of the time by which the first sections must end. What one leaves over goes to the next.
_KERNELS_END, _RANKS_END = 0.22, 0.58
_CONNECTING_SECONDS = 60
_BYTES_FOR_ALL_STEPS = 70e9
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu-report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it stops, with what it has")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="how many share the GPU, in each job")
    parser.add_argument("--small", action="store_true", help="tiny sizes and fewer cases, to try the command itself")
    parser.add_argument("--wheels", type=Path, default=Path("wheels"), help="the folder with the gathered wheels")
    parser.add_argument("--gather", action="store_true", help="only download the wheels that a machine may lack")
    parser.add_argument("--python-version", default=platform.python_version(), help="of the machine to gather for")
    parser.add_argument("--machine", default="x86_64", help="its processor: x86_64 or aarch64")
    return parser


class _Run:
    def __init__(self, flags: argparse.Namespace, report: Report, folder: Path) -> None:
        self.flags, self.report, self.folder, self.seconds = flags, report, folder, 60 * flags.minutes

    def job(self, name: str, module: str, *arguments: object, environments: list[dict[str, str]] | None = None) -> Job:
        command = [f"bench.gpu_report.{module}", *arguments, *["--small"] * self.flags.small]
        return Job(name, self.folder, command, environments or [{}])

    def section(self, *fields: object) -> Section:
        self.report.sections.append(section := Section(*fields))
        print(f"{self.report.seconds:4.0f} s  {section.title}", flush=True)
        return section

    def machine(self) -> dict[str, str]:
        self.section("Machine", "", ("What", "Value")).jobs.append(job := self.job("machine", "machine"))
        self.report.finish([job], self.seconds)
        return dict(row.strip("| ").split(" | ") for row in job.rows) if not job.has_failed else {}

    def kernels(self) -> None:
        text = (
            "The difference is from the reference, as a share of its largest value. The share of bandwidth counts the "
            "bytes that a kernel must read and write, against those of a plain copy in the same run."
        )
        columns = (
            "Kernel",
            "Result",
            "Difference",
            "Time",
            "Share of bandwidth",
            "Inductor's time",
            "Against Inductor",
        )
        self.section("1. Kernels", text, columns).jobs.append(job := self.job("kernels", "kernels"))
        self.report.finish([job], _KERNELS_END * self.seconds)

    def ranks(self, nccl_version: tuple[int, ...]) -> None:
        text = (
            "In float32 the difference is from eager. Under autocast it is the error against float32, as a multiple of "
            "the error of eager's own autocast. Ranks take turns on the card, so no time is given."
        )
        columns = ("Ranks", "Over", "Case", "Result", "Difference", "Note")
        section, until = self.section("2. Several ranks on the one card", text, columns), _RANKS_END * self.seconds
        for way in ["nccl"] * (nccl_version >= (2, 30)) + ["nccl-sockets", "gloo"]:
            section.jobs.append(first := self._ranks_job(self.flags.ranks[0], way))
            connected = min(until, self.report.seconds + _CONNECTING_SECONDS)
            self.report.wait(lambda job=first: bool(job.rows) or not job.is_running, connected)
            if first.rows or way == "gloo":
                section.jobs += [self._ranks_job(ranks, way) for ranks in self.flags.ranks[1:]]
                break
            first.stop()
            section.given_up.append(section.jobs.pop())
        self.report.finish(section.jobs, until)

    def _ranks_job(self, ranks: int, way: str) -> Job:
        def environment(rank: int) -> dict[str, str]:
            sharing = {
                "nccl": {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4"},
                "nccl-sockets": {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"},  # They pass for several hosts.
            }
            return {"RANK": str(rank), "WORLD_SIZE": str(ranks), **_LOOPBACK, **sharing.get(way, {})}

        name = f"{ranks}-ranks-{way}"
        arguments = ("--way", way, "--store", self.folder / f"{name}.store")
        return self.job(name, "ranks", *arguments, environments=list(map(environment, range(ranks))))

    def steps(self, memory_bytes: float) -> None:
        text = (
            "A Llama of 1.2B parameters in bfloat16 with random weights. Training is 2x2,048 tokens with fused AdamW. "
            "Decoding is one token with a cache of 1,024, under CUDA graphs. The predictions are fxshard's."
        )
        columns = ("Step", "Backend", "Time", "Predicted time", "Peak memory", "Predicted peak", "First step", "Note")
        section = self.section("3. Steps on one rank", "A tiny Llama." if self.flags.small else text, columns)
        cases = [(step, backend) for step in ("training", "decoding") for backend in ("fxshard", "inductor")]
        # Compiling takes most of the time, so all do it at once if they fit. They then take turns to be timed.
        for batch in [cases] if memory_bytes >= _BYTES_FOR_ALL_STEPS else [[case] for case in cases]:
            lock = ("--lock", self.folder / "gpu.lock", "--patience", 0.8 * (self.seconds - self.report.seconds))
            jobs = [self.job("-".join(case), "steps", *case, *lock) for case in batch]
            section.jobs += jobs
            self.report.finish(jobs, self.seconds)


def main() -> None:
    flags = (parser := _parser()).parse_args()
    if flags.gather:
        return wheels.gather(flags.wheels, flags.python_version, flags.machine)
    if not flags.minutes > 0 or min(flags.ranks) < 2:
        parser.error("--minutes must be positive, and --ranks at least 2")
    if not flags.out.parent.is_dir() or flags.out.is_dir():
        parser.error(f"--out {flags.out} is not a file in a folder that exists")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    report = Report(flags.out)
    with tempfile.TemporaryDirectory(prefix="gpu-report-") as name:
        wheels.install_missing(flags.wheels, site := Path(name, "site"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, min(4, (os.cpu_count() or 1) // 4))))
        run = _Run(flags, report, Path(name))
        try:
            if machine := run.machine():
                run.kernels()
                run.ranks(tuple(map(int, machine["NCCL"].split("."))))
                run.steps(1e9 * float(machine["Memory, GB"]))
        finally:
            jobs = [job for section in report.sections for job in section.jobs]
            report.finish(jobs, 0)
        complaints = [job.name for job in jobs if job.complaint()]
        verdict = f"Not all went well in: {', '.join(complaints)}." if complaints else "Nothing failed."
        report.write(f"The run took {report.seconds:.0f} s. {verdict}")
    print(flags.out.read_text())
    sys.exit(bool(complaints))


if __name__ == "__main__":
    main()
