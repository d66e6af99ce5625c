"""The tools that a model is given. Existing prompts rely on their names and first words."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from warpsmith.common.diagnostics import CompileError, printable, shorten
from warpsmith.common.report import Report, Status
from warpsmith.common.source import Source
from warpsmith.compiler import sass
from warpsmith.compiler.lint import lint
from warpsmith.compiler.solution import compile_solution
from warpsmith.judge import FurtherCheck, Judge, Options, Protocol, UsageError, Verdict
from warpsmith.judge.api import DEFAULTS, Progress
from warpsmith.judge.job import SourceLike, load_problem
from warpsmith.judge.process.task import TaskError
from warpsmith.judge.profile import Profile, profile
from warpsmith.judge.profile.specs import Specs, find_roofline, find_specs
from warpsmith.judge.summary import summarize
from warpsmith.judge.verdict import Failure

CODE = "kernel_code"
CHECK, PROFILE, SUBMIT = "run_correctness", "profile_kernel", "submit_kernel"
LONGEST_REPLY = 2000

_MOST_KERNELS = 4


@dataclass(frozen=True)
class Reply:
    """A tool's answer: `text` for the model, and `data` for programs."""

    tool: str
    text: str
    status: Status | None = None
    """None if the call made no sense, and so did not run."""
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def refusal(cls, tool: str, reason: str) -> "Reply":
        return cls(tool, printable(f"{shorten(tool, 60)} FAILED: {reason}"))

    @property
    def passed(self) -> bool:
        return self.status is Status.PASS

    @property
    def counts(self) -> bool:
        """Whether to charge the model for the call: not if the machine or the problem failed."""
        return self.status is None or self.status.exit_code != 2


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    takes_code: bool = True
    needs_problem: bool = False

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        if not self.takes_code:
            return {"type": "object", "properties": {}}
        code = {"type": "string", "description": "The whole Python file that defines ModelNew."}
        return {"type": "object", "properties": {CODE: code}, "required": [CODE]}

    def for_openai(self) -> dict[str, Any]:
        """An entry for the `tools` of a chat completion."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}


TOOLS = {
    tool.name: tool
    for tool in (
        Tool(
            "get_gpu_specs",
            "The GPU's architecture, SMs, memory, bandwidth and shared memory.",
            takes_code=False,
        ),
        Tool("static_check", "Finds known mistakes at once, with no build."),
        Tool("compile_kernel", "Builds the solution, and gives its first errors or its kernels."),
        Tool(
            CHECK,
            "Builds the solution, and compares it with the reference on several kinds of input.",
            needs_problem=True,
        ),
        Tool(
            PROFILE,
            "Checks and times the solution, and gives each kernel's time, bandwidth, occupancy "
            "and likely bottleneck.",
            needs_problem=True,
        ),
        Tool(
            "disassemble_kernel",
            "Summarises the SASS of each load_inline kernel: registers, spills, load widths and "
            "instruction mix.",
        ),
        Tool(
            "ert_roofline",
            "Measures the GPU's memory bandwidth and its peak arithmetic throughput.",
            takes_code=False,
        ),
        Tool(SUBMIT, "The final check and timing. It ends the episode.", needs_problem=True),
    )
}
"""Those that are on offer by default."""

_SANITIZE = Tool(
    "sanitize_kernel",
    "Checks the solution, and runs its kernels under compute-sanitizer, which finds accesses out "
    "of bounds and races in shared memory.",
    needs_problem=True,
)
KNOWN_TOOLS = {name: tool for name, tool in TOOLS.items() if name != SUBMIT}
KNOWN_TOOLS |= {_SANITIZE.name: _SANITIZE, SUBMIT: TOOLS[SUBMIT]}


def choose_tools(names: Collection[str]) -> tuple[str, ...]:
    """In their usual order, and with `submit_kernel`. `all` stands for the default ones."""
    if unknown := [name for name in names if name not in (*KNOWN_TOOLS, "all")]:
        raise UsageError(f"{unknown[0]!r} is not a tool: choose from {', '.join(KNOWN_TOOLS)}")
    chosen = {*names, SUBMIT, *(TOOLS if "all" in names else ())}
    return tuple(name for name in KNOWN_TOOLS if name in chosen)


class Toolbox:
    """Runs the tools. It keeps no state but facts about the GPU, so threads may share one."""

    def __init__(
        self, judge: Judge, problem: SourceLike | None = None, options: Options = DEFAULTS
    ) -> None:
        self._judge = judge
        self._problem = problem
        self._options = options
        self._specs = functools.cache(lambda: find_specs(judge, options))
        self._roofline = functools.cache(lambda: find_roofline(judge, options))

    def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        problem: SourceLike | None = None,
        progress: Progress | None = None,
    ) -> Reply:
        """Gives a reply whatever the call, and raises only `CancelledError`, if it is stopped.

        `problem` takes the place of the toolbox's own. `progress` hears of each stage of a job.
        """
        tool, code = KNOWN_TOOLS.get(name), (arguments or {}).get(CODE)
        if tool is None:
            return Reply.refusal(name, f"There is no such tool. Use one of {', '.join(TOOLS)}.")
        if tool.takes_code and not (isinstance(code, str) and code.strip()):
            return Reply.refusal(name, f"Give the whole Python file as the string {CODE}.")
        problem = problem or self._problem
        if tool.needs_problem and problem is None:
            return Reply.refusal(name, "Name the problem: a file, or a bundled problem.")
        run: Callable[..., Reply] = getattr(self, f"_{name}")
        try:
            if not tool.takes_code:
                return run(name)
            solution = Source.from_text(str(code))
            return run(name, solution, problem and load_problem(problem), progress)
        except UsageError as error:
            return Reply.refusal(name, str(error))
        except CompileError as error:
            status, message = Status.COMPILE_ERROR, "The solution is refused."
            return _reply(
                name, Report(status=status, message=message, diagnostics=error.diagnostics)
            )
        except Failure as failure:
            return _reply(name, failure.verdict())
        except (TaskError, OSError) as error:
            return _reply(
                name, Report(status=Status.UNAVAILABLE, message=f"It can't run: {error}.")
            )

    def _get_gpu_specs(self, name: str) -> Reply:
        gpu = self._specs()
        if isinstance(gpu, str):
            text = f"GPU specs for this machine: no GPU ({gpu}). Solutions run on the CPU."
            return Reply(name, text, Status.PASS, _data(text, gpu=None))
        text = f"GPU specs for {gpu.name}: {_describe(gpu)}"
        return Reply(name, text, Status.PASS, _data(text, gpu=dataclasses.asdict(gpu)))

    def _ert_roofline(self, name: str) -> Reply:
        gpu = self._specs()
        if isinstance(gpu, str):
            return _reply(name, Report(status=Status.UNAVAILABLE, message=f"No GPU: {gpu}."))
        roofline = self._roofline()
        gbps = roofline["copy_gbps"]
        lines = [f"A copy moves {gbps:,.0f} GB/s on the {gpu.name}, reads and writes together."]
        for kind in ("fma", "fp32", "tf32", "fp16", "bf16"):
            label = "fp32 FMA (nominal)" if kind == "fma" else f"{kind} matrix product"
            tflops = roofline[f"{kind}_tflops"]
            ridge = f"memory-bound under {1e3 * tflops / gbps:.0f} FLOP/byte"
            lines.append(f"{label}: {tflops:.1f} TFLOP/s; {ridge}")
        text = "\n".join(lines)
        return Reply(name, f"{name} PASSED: {text}", Status.PASS, _data(text, ceilings=roofline))

    def _static_check(
        self, name: str, solution: Source, problem: Source | None, progress: Progress | None
    ) -> Reply:
        return _reply(name, lint(solution, problem))

    def _compile_kernel(
        self, name: str, solution: Source, problem: Source | None, progress: Progress | None
    ) -> Reply:
        """The compiler only reads the file. Importing it is left to the judge's sandbox."""
        built = compile_solution(solution, problem=problem, **self._build_settings())
        if not built.passed or problem is None:
            return _reply(name, built)
        imported = self._judge.build(problem, solution, self._options, progress)
        if built.builds and (imported.passed or imported.status is Status.UNAVAILABLE):
            return _reply(name, built)  # CUDA builds with no GPU, though it can't be loaded.
        return _reply(name, imported)

    def _run_correctness(
        self, name: str, solution: Source, problem: Source, progress: Progress | None
    ) -> Reply:
        return _reply(name, self._judge.check(problem, solution, self._options, progress))

    def _sanitize_kernel(
        self, name: str, solution: Source, problem: Source, progress: Progress | None
    ) -> Reply:
        also = (*self._options.also, FurtherCheck.SANITIZER)
        options = dataclasses.replace(self._options, protocol=Protocol.STRICT, also=also)
        return _reply(name, self._judge.check(problem, solution, options, progress))

    def _profile_kernel(
        self, name: str, solution: Source, problem: Source, progress: Progress | None
    ) -> Reply:
        report = profile(self._judge, problem, solution, self._options, progress=progress)
        return _reply(name, report, report.summary(_MOST_KERNELS))

    def _disassemble_kernel(
        self, name: str, solution: Source, problem: Source | None, progress: Progress | None
    ) -> Reply:
        return _reply(name, sass.disassemble(solution, problem=problem, **self._build_settings()))

    def _submit_kernel(
        self, name: str, solution: Source, problem: Source, progress: Progress | None
    ) -> Reply:
        return _reply(name, self._judge.evaluate(problem, solution, self._options, progress))

    def _build_settings(self) -> dict[str, Any]:
        options = self._options
        return {"stock": options.stock_build, "timeout": options.build_timeout, "run": False}


def _reply(name: str, report: Report, text: str | None = None) -> Reply:
    if isinstance(report, Verdict):
        # `max_error` is of the problem's own inputs alone, and would contradict the line below.
        text = summarize(dataclasses.replace(report, max_error=None))
        text = text.removeprefix(f"{report.status}: ")
    text = text or report.summary()
    if report.passed and isinstance(report, Verdict | Profile) and report.largest_error:
        first, _, rest = text.partition("\n")  # A long reply is cut at its end.
        error = report.largest_error
        text = (
            f"{first}\nThe largest error is {error.size:.2g}, with {error.inputs}.\n{rest}".strip()
        )
    if report.status.exit_code == 2:
        culprit = "machine" if report.status is Status.UNAVAILABLE else "problem's file"
        text = f"The {culprit} is at fault, not you, and this call does not count. {text}"
    elif not report.passed:
        text = f"{report.status}. {text}"
    text = f"{name} {'PASSED' if report.passed else 'FAILED'}: {text}"
    data = report.to_json()
    for listing in data["kernels"] if isinstance(report, sass.Disassembly) else ():
        del listing["sass"]
    return Reply(name, shorten(printable(text), LONGEST_REPLY), report.status, data)


def _data(message: str, **fields: object) -> dict[str, Any]:
    return Report(status=Status.PASS, message=message).to_json() | fields


def _describe(gpu: Specs) -> str:
    return (
        f"{gpu.arch}, {gpu.multiprocessors} SMs; {gpu.memory_bytes / 2**30:.1f} GiB of memory "
        f"at {gpu.peak_gbps:,.0f} GB/s (nominal); {gpu.l2_bytes >> 20} MiB of L2; shared memory "
        f"{gpu.shared_bytes_per_sm >> 10} KiB an SM, up to {gpu.shared_bytes_per_block >> 10} "
        f"KiB a block (over 48 KiB by opt-in); {gpu.threads_per_sm:,} threads and "
        f"{gpu.registers_per_sm:,} registers an SM."
    )
