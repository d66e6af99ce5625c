"""Measures the stored reports again, and lists what misses a target or has become slower."""

import argparse
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from warpsmith.bench.report import Report, Result, load_report

STORED = Path(__file__).with_name("results")

_FOUR = "l1_normalize logsumexp importance_sampling pairwise_readout"
_LOSSES = "softmax log_softmax cross_entropy token_log_probs"
_GRAPHS = "edge_mlp pairwise_readout -k edge_mlp -k N=36"
ARGUMENTS = {
    "language-models": f"{_LOSSES} linear_token_log_probs",
    "language-models-backward": f"{_LOSSES} linear_token_log_probs --backward",
    "sweep-language-models": f"{_LOSSES} --sweep --seed 3112",
    "forward": _FOUR,
    "backward": f"{_FOUR} --backward",
    "programs": "--programs",
    "mixtures": "mixture_log_prob",
    "mixtures-backward": "mixture_log_prob --backward",
    "sweep-backward": f"{_FOUR} mixture_log_prob --sweep --backward --no-compile --seed 2701",
    "graphs": _GRAPHS,
    "graphs-backward": f"{_GRAPHS} --backward",
    "backend": "--backend",
    "backend-backward": "--backend --backward",
    "sweep": f"{_FOUR} --sweep --seed 1225",
    "portable": f"{_FOUR} --portable --no-compile",
}
_NOISE = 1.02


def measure(name: str, folder: Path, options: list[str]) -> bool:
    """Each report has a process of its own, so that none inherits another's caches or errors."""
    path = folder / f"{name}.json"
    path.unlink(missing_ok=True)
    arguments = [*ARGUMENTS[name].split(), *options, "--out", str(path)]
    if (STORED / f"{name}.png").exists():
        arguments += ["--plot", str(path.with_suffix(".png"))]
    with path.with_suffix(".txt").open("w") as log:
        command = [sys.executable, "-m", "warpsmith", "bench", *arguments]
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    print(f"{name}: " + (f"failed, see {log.name}" if status else "right"), flush=True)
    if path.exists():
        for line in findings(load_report(path), load_report(STORED / path.name)):
            print(f"  {line}", flush=True)
    return not status


def findings(new: Report, stored: Report) -> Iterator[str]:
    unmeasured = Counter[str]()
    for name, targets in [("the run", new.targets), *((r.name, r.targets) for r in new.results)]:
        for target in targets:
            if target.measured is None:
                unmeasured[str(target)] += 1
            elif not target.met and not target.stretch:
                yield f"misses {target}: {name} ({target.measured:.3g})"
    yield from (f"not measured: {target} ({count})" for target, count in unmeasured.items())
    if not (new.card and stored.card and new.card.name == stored.card.name):
        yield "the times are not compared, since the stored ones are of another device"
        return
    if new.ceilings and stored.ceilings:
        yield f"a copy moves {new.ceilings.copy_gbps:,.0f} GB/s ({stored.ceilings.copy_gbps:,.0f})"
    results = {result.name: result for result in new.results}
    for old in stored.results:
        yield from slowdown(results.get(old.name), old)


def slowdown(new: Result | None, old: Result) -> Iterator[str]:
    """A wall time follows the host, so it must also have risen more than eager's has."""
    if not (before := old.time_us()):
        return
    if not (new and (now := new.time_us())):
        yield f"not timed: {old.name}"
        return
    eager_now, eager_before = new.time_us("eager"), old.time_us("eager")
    host = eager_now / eager_before if old.timer != "device" and eager_now and eager_before else 1
    if now > _NOISE * max(host, 1) * before:
        line = f"{now / before - 1:.0%} slower: {old.name}, {now:,.1f} µs ({before:,.1f})"
        yield line + f", and eager {host - 1:.0%}" * (host > _NOISE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets each report with its chart and its output")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ARGUMENTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the commands")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ARGUMENTS]:
        parser.error(f"there is no report named {unknown[0]}; --help lists them")
    if args.folder.resolve() == STORED.resolve():
        parser.error("that would overwrite the reports to compare with; name another folder")
    args.folder.mkdir(parents=True, exist_ok=True)
    options = ["--quick"] * args.quick
    right = [measure(name, args.folder, options) for name in args.names or ARGUMENTS]
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
