"""Time whole training steps in Sampan and its peers. The report goes to stdout, progress to stderr.

The exit status is 1 if Sampan fails on a workload or its losses differ from PyTorch's.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import shutil
import sys
from pathlib import Path

import sampan as sp
from benchmarks import machine, method, report
from benchmarks.contenders import CONTENDERS, PEERS, REFERENCE, SUBJECT
from benchmarks.imports import import_seconds
from benchmarks.results import Run
from benchmarks.target import CPU, Target
from benchmarks.worker import WorkerError
from benchmarks.workloads import AWKWARD, LARGE, STANDARD, WORKLOADS

GROUPS = {"standard": STANDARD, "awkward": AWKWARD, "large": LARGE, "all": STANDARD | AWKWARD}
QUICK_CACHE = Path(__file__).resolve().parent.parent / "build" / "benchmark-cache"
MAX_IMPORT_ROUNDS = 5
TINYGRAD_SWITCHES = ("BEAM", "JITBEAM", "FUSE_OPTIM", "WINO")  # which a report must mention


def main() -> int:
    options = _parse()
    settings = method.Settings(
        contenders=[SUBJECT, *options.peers],
        rounds=options.rounds,
        turn_seconds=options.seconds,
        limit_seconds=options.limit,
        cache=QUICK_CACHE if options.quick else None,
        target=options.device,
    )
    if options.profile:
        return _profile(options.workloads, settings)
    return _compare(options.workloads, settings, options.json)


def _compare(workloads: list[str], settings: method.Settings, json: Path | None) -> int:
    libraries = ["numpy", *dict.fromkeys(CONTENDERS[name].library for name in settings.contenders)]
    run = Run(_describe_machine(settings.target, libraries))
    for name in workloads:
        method.progress(name)
        run.results[name] = method.measure(WORKLOADS[name], settings)
    if not settings.cache:
        method.progress("imports")
        run.import_seconds = import_seconds(libraries, min(settings.rounds, MAX_IMPORT_ROUNDS))
    print(report.as_text(run))
    if json:
        json.write_text(report.as_json(run))
    return int(any(result.entries[SUBJECT].problem for result in run.results.values()))


def _profile(workloads: list[str], settings: method.Settings) -> int:
    for name in workloads:
        try:
            print(f"{name}\n{method.profile(WORKLOADS[name], settings)}\n")
        except WorkerError as error:
            method.progress(f"{SUBJECT} on {name}: {error}")
            return 1
    return 0


def _describe_machine(target: Target, libraries: list[str]) -> dict[str, str]:
    facts = {"device": target.name} | sp.Device(target.name).describe()
    facts.pop("kernel cache", None)  # the workers have their own
    facts |= {"threads": str(machine.cores()), "python": platform.python_version()}
    for library in libraries:
        try:
            facts[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            facts[library] = "not installed"
    if "tinygrad" in libraries:
        facts |= {name: os.environ[name] for name in TINYGRAD_SWITCHES if name in os.environ}
    return facts


def _target(name: str) -> Target:
    try:
        device = sp.Device(name)
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return CPU if device.type == "cpu" else Target(str(device), device.describe()["name"])


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    choices = ", ".join([*WORKLOADS, *GROUPS])
    meaning = 'default: standard; "all" leaves out "large", which is for GPUs'
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{choices} ({meaning})")
    add("--device", type=_target, default=CPU, help="cpu (the default), opencl[:N] or cuda[:N]")
    by_device = "; ".join(f"on {kind}: {', '.join(names)}" for kind, names in PEERS.items())
    add(
        "--peers",
        nargs="*",
        metavar="PEER",
        help=f"those to run (default: all); {by_device}. Losses go unchecked if {REFERENCE} is "
        "left out of a list that has it",
    )
    add("--rounds", type=int, default=9, metavar="N", help="turns for each contender (default: 9)")
    add("--seconds", type=float, default=0.5, metavar="S", help="of each turn (default: 0.5)")
    add("--limit", type=float, default=600, metavar="S", help="for a first step (default: 600)")
    add("--threads", type=int, metavar="N", help="cores for everyone to use (default: all)")
    add(
        "--quick",
        action="store_true",
        help="keep compiled code between runs, and time neither first steps nor imports",
    )
    output = parser.add_mutually_exclusive_group().add_argument
    output("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    output("--profile", action="store_true", help="only print the time of each of Sampan's kernels")

    options = parser.parse_args()
    groups = [GROUPS.get(name, [name]) for name in options.workloads or ["standard"]]
    options.workloads = list(dict.fromkeys(name for group in groups for name in group))
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}; choose from {choices}")
    offered = PEERS[options.device.type]
    asked = offered if options.peers is None else options.peers
    for name in asked:
        if name not in offered:
            peers = ", ".join(offered)
            parser.error(f"there is no peer {name!r} on {options.device.type}; choose from {peers}")
    options.peers = [name for name in offered if name in asked]
    for name in ("rounds", "seconds", "limit", "threads"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, not {value}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no directory {options.json.parent}")
    if options.device == CPU and not options.profile and not shutil.which("cc"):
        parser.error("measuring the processor's peak needs a C compiler named cc")
    if options.threads:
        try:
            machine.confine(options.threads)
        except ValueError as error:
            parser.error(f"--threads: {error}")
    return options


if __name__ == "__main__":
    sys.exit(main())
