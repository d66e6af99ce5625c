"""A solution's machine code, with a summary of what each kernel spends its instructions on."""

import dataclasses
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from warpsmith.common.diagnostics import ToolchainError, printable
from warpsmith.common.report import Report, Status
from warpsmith.common.source import Source
from warpsmith.compiler.build import Build
from warpsmith.compiler.solution import compile_solution
from warpsmith.compiler.toolchain import discovery
from warpsmith.compiler.toolchain.log_parser import KernelResources
from warpsmith.compiler.toolchain.process import output_of

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+((?:@!?\w+\s+)?([A-Z][\w.]*).*?)\s*;", re.M)
# The first pattern that matches an opcode names its class.
_CLASSES = {
    "tensor core": r"\w*MMA\w*",
    "global memory": r"LDG|STG|LD|ST|ATOMG?|REDG?|LDGSTS|UTMA\w+|UBLK\w+",
    "shared memory": r"LDSM?|STSM?|ATOMS|STAS",
    "local memory": r"LDL|STL",
    "constant": r"U?LDCU?",
    "special function": r"MUFU",
    "conversion": r"[FI]2[FI]\w*|FRND",
    "warp": r"SHFL|VOTEU?|C?REDUX|MATCH",
    "barrier": r"\w*BAR\w*|WARPSYNC|SYNCS|FENCE|WARPGROUP",
    "control": r"BRA|BRXU?|EXIT|CALL|RET|BSSY|BSYNC|BREAK|BPT|YIELD|JM[PX]",
    "float32": r"F(ADD|MUL|FMA|MNMX|SETP?|SEL|CHK|SWZADD)\w*",
    "float16": r"H(ADD|MUL|FMA|MNMX|SETP?)2\w*",
    "float64": r"D(ADD|MUL|FMA|SETP|MNMX)",
    "integer": r"U?(V?I[A-Z]+\d?|LEA|LOP3?|SH[FLR]|POPC|FLO|BREV|SGXT|BMSK)",
    "move": r"U?(MOV|SEL|PRMT|PLOP3)|C?S2U?R|R2UR|[PR]2[PR]",
}


@dataclass(frozen=True)
class Listing:
    """One kernel. Counts are of instructions in the code, not of how often they run."""

    kernel: KernelResources
    instructions: int
    mix: dict[str, int]
    opcodes: dict[str, int]
    global_loads: dict[str, int]
    """By width in bits."""
    global_stores: dict[str, int]
    shared_loads: dict[str, int]
    tensor_core: dict[str, int]
    local_loads: int
    local_stores: int
    sass: str

    def summary(self) -> str:
        def widths(counts: dict[str, int]) -> str:
            return ", ".join(f"{n} × {bits} bit" for bits, n in counts.items()) or "none"

        def tally(counts: dict[str, int]) -> str:
            return ", ".join(f"{n} {name}" for name, n in counts.items()) or "none"

        local = f"{self.local_loads} loads, {self.local_stores} stores"
        rows = [
            str(self.kernel),
            f"  {self.instructions} instructions: {tally(self.mix)}",
            f"  global loads: {widths(self.global_loads)}; stores: {widths(self.global_stores)}",
            f"  shared loads: {widths(self.shared_loads)}",
            f"  tensor cores: {tally(self.tensor_core)}",
            f"  local memory: {local if self.local_loads or self.local_stores else 'none'}",
        ]
        return "\n".join(rows)


@dataclass(frozen=True, kw_only=True)
class Disassembly(Report):
    kernels: tuple[Listing, ...] = ()

    def summary(self) -> str:
        return printable("\n".join([super().summary(), *(k.summary() for k in self.kernels)]))

    def sass(self) -> str:
        return "\n\n".join(f"{k.kernel.name} [{k.kernel.arch}]:\n{k.sass}" for k in self.kernels)


def disassemble(
    source: Source,
    arch: str | None = None,
    stock: bool = False,
    problem: Source | None = None,
    timeout: float = 600,
    run: bool = True,
    kernel: str = "",
) -> Disassembly:
    """Builds as `compile_solution` does, and lists the kernels whose names contain `kernel`."""
    built = compile_solution(source, arch, stock, problem, timeout, run)
    report = Disassembly(**{f.name: getattr(built, f.name) for f in dataclasses.fields(Report)})
    if not built.passed:
        return report
    try:
        found = [listing for item in built.builds if item.kernels for listing in _listings(item)]
    except ToolchainError as error:
        return dataclasses.replace(report, status=Status.UNAVAILABLE, message=str(error))
    chosen = tuple(listing for listing in found if kernel in listing.kernel.name)
    if chosen:
        message = f"Disassembled {len(chosen)} kernel{'s' * (len(chosen) > 1)}."
    elif found:
        names = ", ".join(dict.fromkeys(listing.kernel.name for listing in found))
        message = f"No kernel's name contains {kernel!r}. There are: {names}."
    else:
        message = "The solution builds no CUDA kernel from C++."
    return dataclasses.replace(report, message=message, kernels=chosen)


def summarize(kernel: KernelResources, text: str) -> Listing:
    """Counts the instructions in one function of cuobjdump's output."""
    rows = _INSTRUCTION.findall(text)
    while rows and rows[-1][2] == "NOP":  # Padding.
        rows.pop()
    names = [name for _, _, name in rows]
    opcodes = Counter(name.partition(".")[0] for name in names)
    mix: Counter[str] = Counter()
    for opcode, count in opcodes.items():
        mix[next((c for c, p in _CLASSES.items() if re.fullmatch(p, opcode)), "other")] += count

    def widths(*wanted: str) -> dict[str, int]:
        found = Counter(_width(name) for name in names if name.partition(".")[0] in wanted)
        return {str(bits): count for bits, count in sorted(found.items(), reverse=True)}

    return Listing(
        kernel=kernel,
        instructions=len(rows),
        mix=dict(mix.most_common()),
        opcodes=dict(opcodes.most_common()),
        global_loads=widths("LDG", "LD", "LDGSTS"),
        global_stores=widths("STG", "ST"),
        shared_loads=widths("LDS"),
        # Not HFMA2.MMA, which is a plain multiply-add.
        tensor_core=dict(Counter(name for name in names if "MMA" in name.partition(".")[0])),
        local_loads=opcodes["LDL"],
        local_stores=opcodes["STL"],
        sass="\n".join(f"{address}  {instruction}" for address, instruction, _ in rows),
    )


def _width(name: str) -> int:
    suffix = re.search(r"\.[US]?(8|16|64|128|256)\b", name)
    return int(suffix[1]) if suffix else 32


def _listings(build: Build) -> list[Listing]:
    tool, helper = discovery.find_tool("cuobjdump"), discovery.find_tool("nvdisasm")
    environment = {**os.environ, "NVDISASM_PATH": str(Path(helper).parent)}
    dump = output_of(tool, "-sass", str(build.library), environment=environment)
    kernels = {(kernel.symbol, kernel.arch): kernel for kernel in build.kernels}
    parts = re.split(r"^\s*(code for|Function :) (\S+)", dump, flags=re.MULTILINE)
    listings, arch = [], ""
    for heading, name, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if heading == "code for":
            arch = name
        elif kernel := kernels.get((name, arch)) or kernels.get((name, f"{arch}f")):
            listings.append(summarize(kernel, text))
    return sorted(listings, key=lambda listing: (listing.kernel.name, listing.kernel.arch))
