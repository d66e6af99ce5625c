"""Nsight Compute: what to ask of it, and how to read its answer."""

import csv
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from warpsmith.compiler.toolchain.discovery import demangle
from warpsmith.judge.profile.launch import Counters, Launch, Samples, Traffic

MOST_LAUNCHES = 64
"""Each is replayed about a dozen times, so later ones go without counters."""

_SAMPLES = "smsp__pcsamp_sample_count"
_OF_PEAK = "pct_of_peak_sustained_elapsed"
_PIPES = {
    "float32": f"sm__pipe_fma_cycles_active.avg.{_OF_PEAK}",
    "float64": f"sm__pipe_fp64_cycles_active.avg.{_OF_PEAK}",
    "integer": f"sm__pipe_alu_cycles_active.avg.{_OF_PEAK}",
    "tensor core": f"sm__pipe_tensor_cycles_active.avg.{_OF_PEAK}",
    "special function": f"sm__inst_executed_pipe_xu.avg.{_OF_PEAK}",
}
_STALLS = {
    reason: f"smsp__average_warps_issue_stalled_{name}_per_issue_active.ratio"
    for reason, name in (
        ("global memory", "long_scoreboard"),
        ("shared memory", "short_scoreboard"),
        ("barriers", "barrier"),
        ("the load queue", "lg_throttle"),
        ("earlier arithmetic", "wait"),
    )
}
_METRICS = {
    "ns": "gpu__time_duration.sum",
    "blocks": "launch__grid_size",
    "threads": "launch__block_size",
    "registers": "launch__registers_per_thread",
    "static": "launch__shared_mem_per_block_static",
    "dynamic": "launch__shared_mem_per_block_dynamic",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "read": "dram__bytes_read.sum",
    "written": "dram__bytes_write.sum",
    "dram": f"gpu__dram_throughput.avg.{_OF_PEAK}",
    "l2": f"lts__throughput.avg.{_OF_PEAK}",
    "l1": f"l1tex__throughput.avg.{_OF_PEAK}",
    "issue": f"sm__issue_active.avg.{_OF_PEAK}",
    "shared": f"l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.{_OF_PEAK}",
    "passes": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "instructions": "smsp__inst_executed.sum",
    "lanes": "smsp__thread_inst_executed_per_inst_executed.ratio",
    **{
        f"{op} {name}": metric.format(op)
        for op in ("ld", "st")
        for name, metric in (
            ("requests", "l1tex__t_requests_pipe_lsu_mem_global_op_{}.sum"),
            ("sectors", "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum"),
            ("used", "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.ratio"),
            ("local", "smsp__sass_inst_executed_op_local_{}.sum"),
        )
    },
    **_PIPES,
    **_STALLS,
}


def command(ncu: str, log: str, report: str, program: Sequence[str]) -> list[str]:
    """Profiles the launches between the program's cudaProfilerStart and cudaProfilerStop."""
    return [
        ncu,
        "--clock-control=none",  # Locked clocks would slow everyone else on the GPU.
        "--profile-from-start=off",
        f"--launch-count={MOST_LAUNCHES}",
        f"--metrics={','.join((*_METRICS.values(), _SAMPLES))}",
        f"--log-file={log}",
        f"--export={report}",
        *program,
    ]


def print_commands(ncu: str, report: str) -> tuple[list[str], list[str]]:
    """They print what `parse` and `parse_samples` read."""
    common = [
        ncu,
        f"--import={report}",
        "--csv",
        "--print-units=base",
        "--print-kernel-base=mangled",
    ]
    by_line = ["--page=source", "--print-source=cuda,sass", f"--metrics={_SAMPLES}"]
    return [*common, "--page=raw"], [*common, *by_line]


def parse(log: str) -> list[Launch]:
    """The table has a row of units, and then one for each launch."""
    table = csv.DictReader(line for line in log.splitlines() if line.startswith('"'))
    rows = [row for row in table if _number(row.get(_METRICS["ns"]))]
    names = demangle([row["Kernel Name"] for row in rows])
    return [_launch(name, row) for name, row in zip(names, rows, strict=True)]


def parse_samples(listing: str) -> list[Samples]:
    """Each launch has a table for each source file, in which a line precedes its instructions."""
    counts: Counter[tuple[str, str, int]] = Counter()
    file = kernel = ""
    for text in listing.splitlines():
        # ncu does not escape the quotes within a line of source, so this is no real CSV.
        first, *rest = text.strip('"').split('","')
        if first in ("File Path", "File Name"):
            file = rest[0]
        elif first in ("Function Name", "Kernel Name"):
            kernel = rest[0]
        elif first.isdecimal() and rest and (count := int(_number(rest[-1]))):
            counts[kernel, file, int(first)] += count
    names = demangle([kernel for kernel, _, _ in counts])
    places = zip(names, counts.items(), strict=True)
    return [Samples(name, file, line, count) for name, ((_, file, line), count) in places]


def complaint(log: str) -> str | None:
    """Why there is no table, if ncu says."""
    if "ERR_NVGPUCTRPERM" in log:
        return "the driver lets only administrators read the GPU's counters (ERR_NVGPUCTRPERM)"
    found = re.search(r"^==ERROR== (?!The application returned)(.*)", log, re.MULTILINE)
    return found[1].strip().rstrip(".") if found else None


def _launch(name: str, row: Mapping[str, str]) -> Launch:
    value = {key: _number(row.get(metric)) for key, metric in _METRICS.items()}
    loads, stores = (
        Traffic(value[f"{op} requests"], value[f"{op} sectors"], value[f"{op} used"] or 32)
        for op in ("ld", "st")
    )
    counters = Counters(
        dram_bytes=value["read"] + value["written"],
        dram_share=value["dram"] / 100,
        l2_share=value["l2"] / 100,
        l1_share=value["l1"] / 100,
        issue_share=value["issue"] / 100,
        pipe_shares={pipe: value[pipe] / 100 for pipe in _PIPES},
        loads=loads,
        stores=stores,
        shared_share=value["shared"] / 100,
        bank_conflict_share=value["conflicts"] / max(value["passes"], 1),
        local_share=(value["ld local"] + value["st local"]) / max(value["instructions"], 1),
        active_lanes=value["lanes"] or 32,
        stalls={reason: value[reason] for reason in _STALLS},
    )
    return Launch(
        name=name,
        time_us=value["ns"] / 1e3,
        blocks=int(value["blocks"]),
        threads=int(value["threads"]),
        registers=int(value["registers"]),
        shared_bytes=int(value["static"] + value["dynamic"]),
        occupancy=value["occupancy"] / 100,
        counters=counters,
    )


def _number(text: str | None) -> float:
    """0 for a metric that this GPU lacks."""
    try:
        number = float((text or "").replace(",", ""))
    except ValueError:
        return 0.0
    return number if math.isfinite(number) else 0.0
