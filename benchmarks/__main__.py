"""Time whole steps in Sampan and its peers. The report goes to stdout, and progress to stderr.

The exit status is 1 if Sampan fails on a workload or its losses or logits differ from PyTorch's.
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
from benchmarks.entrants import Variant
from benchmarks.imports import import_seconds
from benchmarks.results import Run
from benchmarks.target import CPU, Target
from benchmarks.worker import WorkerError
from benchmarks.workloads import AWKWARD, INFERENCE, LARGE, STANDARD, WORKLOADS

GROUPS = {
    "standard": STANDARD,
    "awkward": AWKWARD,
    "inference": INFERENCE,
    "large": LARGE,
    "all": STANDARD | AWKWARD | INFERENCE,
}
CACHE = Path(__file__).resolve().parent.parent / "build" / "benchmark-cache"
MAX_IMPORT_ROUNDS = 5
TINYGRAD_SWITCHES = ("BEAM", "JITBEAM", "FUSE_OPTIM", "WINO")  # which a report must mention


def main() -> int:
    options = _parse()
    method.progress(f"Measuring {Path(sp.__file__).parent}")
    plan = {name: _settings(name, options) for name in options.workloads}
    return _profile(plan) if options.profile else _compare(plan, options)


def _settings(workload: str, options: argparse.Namespace) -> method.Settings:
    peers = PEERS[options.device.type]
    usual = [REFERENCE] if workload in INFERENCE else peers
    asked = usual if options.peers is None else options.peers
    contenders = [SUBJECT, *(name for name in peers if name in asked)]
    return method.Settings(
        contenders=contenders,
        rounds=options.rounds,
        turn_seconds=options.seconds,
        limit_seconds=options.limit,
        cache=options.cache / workload,
        cold=contenders if options.cold is None else options.cold,
        variants=options.variants,
        target=options.device,
    )


def _compare(plan: dict[str, method.Settings], options: argparse.Namespace) -> int:
    used = (CONTENDERS[name].library for each in plan.values() for name in each.contenders)
    libraries = ["numpy", *dict.fromkeys(used)]
    run = Run(_describe_machine(options.device, libraries))
    if Variant.BF16 in options.variants and options.device == CPU:
        absent = "none, so bf16 can gain no speed on this processor"
        run.machine["bfloat16 instructions"] = "yes" if machine.has_bfloat16() else absent
    for name, settings in plan.items():
        method.progress(name)
        run.results[name] = method.measure(WORKLOADS[name], settings)
        if options.json:  # as it goes, so that an interrupted run keeps what it has
            options.json.write_text(report.as_json(run))
    if options.cold is None:
        method.progress("imports")
        run.import_seconds = import_seconds(libraries, min(options.rounds, MAX_IMPORT_ROUNDS))
    print(report.as_text(run))
    if options.json:
        options.json.write_text(report.as_json(run))
    own = {SUBJECT, *(variant.of(SUBJECT) for variant in Variant)}
    entries = (item for result in run.results.values() for item in result.entries.items())
    return int(any(entry.problem for name, entry in entries if name in own))


def _profile(plan: dict[str, method.Settings]) -> int:
    for name, settings in plan.items():
        try:
            print(f"{name}: {method.profile(WORKLOADS[name], settings)}\n")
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
        help=f"those to run (default: all, but only {REFERENCE} for inference); {by_device}. "
        f"Outputs go unchecked if {REFERENCE} is left out of a list that has it",
    )
    add("--rounds", type=int, default=9, metavar="N", help="turns for each contender (default: 9)")
    add("--seconds", type=float, default=0.5, metavar="S", help="of each turn (default: 0.5)")
    add("--limit", type=float, default=600, metavar="S", help="for a first step (default: 600)")
    add("--threads", type=int, metavar="N", help="cores for everyone to use (default: all)")

    add = parser.add_argument_group("further entrants, in the same rounds").add_argument
    add("--precision", choices=["fp32", "bf16"], help=f"bf16 adds Sampan and {REFERENCE} at that")
    add("--scaling", action="store_true", help="add Sampan, and the peak, on one thread")
    add("--growth", action="store_true", help="add Sampan at 10 times the batch, and the length")

    caching = parser.add_argument_group("compiled code")
    caching.add_argument(
        "--cache",
        type=Path,
        default=CACHE,
        metavar="DIR",
        help="where every run leaves it, in DIR/WORKLOAD/CONTENDER, which a cold start first "
        "empties; torch.compile's take 150 MB each (default: build/benchmark-cache)",
    )
    start = caching.add_mutually_exclusive_group().add_argument
    start("--cold", nargs="+", metavar="CONTENDER", help="start only these cold; time no imports")
    start(
        "--quick",
        action="store_const",
        const=[],
        dest="cold",
        help="start nobody cold, and so time neither first steps nor imports",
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
    for name in options.peers or []:
        if name not in offered:
            peers = ", ".join(offered)
            parser.error(f"there is no peer {name!r} on {options.device.type}; choose from {peers}")
    contenders = [SUBJECT, *(offered if options.peers is None else options.peers)]
    for name in options.cold or []:
        if name not in contenders:
            parser.error(f"--cold: {name!r} is not one of {', '.join(contenders)}")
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
    if options.scaling and (options.device != CPU or machine.cores() == 1):
        parser.error("--scaling needs the CPU, and more than one core")
    wanted = {
        Variant.BF16: options.precision == "bf16",
        Variant.ONE_THREAD: options.scaling,
        Variant.LARGER_BATCH: options.growth,
        Variant.LONGER: options.growth,
    }
    options.variants = [variant for variant in Variant if wanted[variant]]
    return options


if __name__ == "__main__":
    sys.exit(main())
