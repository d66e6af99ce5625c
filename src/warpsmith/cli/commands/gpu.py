"""`warpsmith gpu`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

if TYPE_CHECKING:
    from warpsmith.cli.environment import Machine


def gpu(
    roofline: Annotated[
        bool, Option("--roofline", help="Measure the GPU's bandwidth and arithmetic rates.")
    ] = False,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda[:N]", help="A GPU, if there is one.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the GPU, the toolchain and what is missing."""
    from warpsmith.cli.environment import describe_machine
    from warpsmith.measure.device import DeviceError

    try:
        machine = describe_machine(device, roofline=roofline)
    except DeviceError as error:
        raise typer.BadParameter(str(error)) from None
    if as_json:
        print(json.dumps({"format": 1, **asdict(machine)}, indent=1))
    else:
        for label, text in _lines(machine):
            print(f"{label:<11}{text}".rstrip())
    if roofline and machine.ceilings is None:
        print(f"--roofline needs a GPU, and {machine.no_card}.", file=sys.stderr)
        raise typer.Exit(2)


def _lines(machine: "Machine") -> Iterator[tuple[str, str]]:
    if gpu := machine.card:
        free_gib, total_gib = (machine.free_bytes or 0) / 2**30, gpu.memory_bytes / 2**30
        yield "GPU", f"{gpu.name} ({machine.device}), {gpu.arch}, {gpu.multiprocessors} SMs"
        yield "memory", f"{free_gib:.1f} of {total_gib:.1f} GiB free, {gpu.l2_bytes >> 20} MiB L2"
        yield "driver", gpu.driver or "unknown"
    else:
        yield "GPU", f"none: {machine.no_card}. The operators take their PyTorch path."
    yield "versions", ", ".join(f"{name} {v}" for name, v in machine.versions.items() if v)
    yield "cache", machine.cache
    yield "", ""
    for tool in machine.tools:
        yield tool.name, tool.found or f"MISSING, needed for {tool.needed_for}: {tool.hint}"
    if roofline := machine.ceilings:
        yield "", ""
        yield "copy", f"{roofline.copy_gbps:7,.0f} GB/s"
        for label, tflops, how in (
            ("fp32 FMA", roofline.fma_tflops, "lanes × clock"),
            ("fp32", roofline.fp32_tflops, "matrix product"),
            ("tf32", roofline.tf32_tflops, "matrix product"),
            ("fp16", roofline.fp16_tflops, "matrix product"),
            ("bf16", roofline.bf16_tflops, "matrix product"),
        ):
            ridge = tflops * 1e3 / roofline.copy_gbps
            yield label, f"{tflops:7.1f} TFLOP/s ({how}); memory-bound under {ridge:.0f} FLOP/byte"
