"""All that the loop itself says to the model."""

import re
from pathlib import Path

from warpsmith.agent.settings import Backend, Settings
from warpsmith.agent.tools import CHECK, SUBMIT
from warpsmith.agent.transcript import Outcome
from warpsmith.common.source import Source
from warpsmith.judge import FurtherCheck, Options, Verdict

NO_CALL = f"You called no tool. Call one, and give the whole file as kernel_code; {SUBMIT} ends."
NO_MODEL = "The code in your reply defines no class ModelNew, so it was not run."
CUT_OFF = "Your reply was cut off at the token limit. Think less, and keep the code short."
UNREADABLE_CALL = "The server could not read your tool call. Its arguments must be valid JSON."
FENCE_FAILED = "That is the result for the code in your reply. Send the whole file again, mended."
FENCE_PASSED = f"The code in your reply passed. Improve it, or send it again or to {SUBMIT} to end."

_LANGUAGES = {
    "cuda": "CUDA C++, built with torch.utils.cpp_extension.load_inline",
    "triton": "Triton",
    "cpp": "C++, built with torch.utils.cpp_extension.load_inline, since there is no GPU here",
}


def example(language: str) -> str:
    return (Path(__file__).with_name("examples") / f"add_in_{language}.py").read_text()


def fence(code: str) -> str:
    mark = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    return f"{mark}python\n{code.strip()}\n{mark}"


def system(settings: Settings, options: Options, reference: Verdict) -> str:
    """`reference` is the verdict on the problem's own model: it has the device and tolerance."""
    no_gpu = reference.device == "cpu" and settings.backend is Backend.CUDA
    language = "cpp" if no_gpu else settings.backend.value
    rules = [
        "A solution is one Python file that defines ModelNew, with the constructor and forward of "
        "the problem's Model. Its outputs have the same shapes and dtypes.",
        "Create parameters with the names, shapes and order that Model has, so the weights match.",
        _tolerance(options, reference),
        "Do all the work in every call of forward. Keep no results, and write only to the inputs "
        "that Model writes to.",
        _timing(options, reference),
        "It must launch a kernel of its own."
        if options.require_kernel
        else "It may leave some operators to PyTorch.",
    ]
    tokens = f", and {settings.token_budget:,} tokens in all" if settings.token_budget else ""
    check = f"Use {CHECK} until it passes, then make it faster. " if CHECK in settings.tools else ""
    return "\n\n".join(
        [
            f"You write fast kernels for PyTorch, in {_LANGUAGES[language]}. The device is "
            f"{reference.device_name}, and the precision {options.precision}. A solution must be "
            "right; its score is then its speedup over the problem's own code.",
            "\n".join(f"- {rule}" for rule in rules),
            f"You have {_count(settings.max_turns, 'turn')} and "
            f"{_count(settings.max_tool_calls, 'tool call')}{tokens}. A turn may make several "
            f"calls. Each call takes the whole file as kernel_code. {check}"
            f"Finish with {SUBMIT}, which ends the episode.",
            f"For example, this solves a problem whose forward returns a + b:\n"
            f"{fence(example(language))}",
            settings.instructions,
        ]
    ).strip()


def task(problem: Source, best: Outcome | None = None, feedback: str = "") -> str:
    """After the first round, `best` is the best so far, and `feedback` its profile or its fault."""
    parts = [f"Write ModelNew for this problem:\n{fence(problem.text)}"]
    if best and best.code:
        lead, goal = "Your last solution failed", "Mend it, or start afresh."
        if best.speedup is not None:
            lead = f"The best solution so far has a speedup of {best.speedup:.3g}×"
            goal = "Write a faster one."
        parts += [f"{lead}:\n{fence(best.code)}", feedback, goal]
    return "\n\n".join(filter(None, parts))


def budget_warning(turns: int, calls: int, tokens: int | None, next_turn_tokens: int) -> str:
    """Empty until the end is near. The first three arguments are what is left."""
    few_tokens = tokens is not None and tokens < 2 * next_turn_tokens
    if min(turns, calls) <= 0 or (turns > 2 and calls > 3 and not few_tokens):
        return ""
    left = f"{_count(turns, 'turn')} and {_count(calls, 'tool call')}"
    left += f", and {max(tokens or 0, 0):,} tokens," if few_tokens else ""
    when = "now" if min(turns, calls) == 1 or few_tokens else "soon"
    return f"Budget warning: {left} left. Call {SUBMIT} {when} with your best solution."


def _timing(options: Options, reference: Verdict) -> str:
    if not options.strict:
        return (
            "The time is the mean of 100 calls of forward between CUDA events, on the same inputs."
        )
    longer = "the longer of its time on the host and on the GPU, from an empty L2 cache"
    cost = "its wall time" if reference.device == "cpu" else longer
    backward = " Forward and backward are also timed together." * options.backward
    return f"A call of forward on new inputs is timed, by {cost}; __init__ is not.{backward}"


def _tolerance(options: Options, reference: Verdict) -> str:
    tolerance = f"{reference.tolerance:.2g}" if reference.tolerance else "the dtype's tolerance"
    if not options.strict:
        return f"Outputs must pass torch.allclose with atol = rtol = {tolerance}."
    tf32 = (
        "TF32 is allowed."
        if options.tf32
        else "Be as exact as PyTorch is by default, which is also how it is timed: TF32 will do "
        "where cuDNN uses it, as in convolutions, and is too coarse for float32 matrix products."
    )
    further = [kind for kind in FurtherCheck if options.asks_for(kind)]
    return (
        f"The tolerance for each element is {tolerance} × max(|expected|, the output's root mean "
        f"square). Assume no range of values. It is tried with: {'; '.join(reference.checked)}. "
        + (f"These are checked too: {', '.join(further)}. " if further else "")
        + tf32
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
