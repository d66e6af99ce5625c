"""This machine's card and toolchain, and what is missing."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import util

import torch
from cuda import pathfinder

from warpsmith.measure.ceilings import Ceilings, measure_ceilings
from warpsmith.measure.device import (
    Card,
    choose_device,
    describe_card,
    software_versions,
    why_no_gpu,
)
from warpsmith.runtime import cache_root


@dataclass(frozen=True)
class Tool:
    name: str
    needed_for: str
    found: str | None
    """Where it is, or None if it is missing."""
    cure: str


@dataclass(frozen=True)
class Machine:
    """`no_card` says why there is no `card`."""

    device: str
    card: Card | None
    no_card: str | None
    free_bytes: int | None
    ceilings: Ceilings | None
    versions: dict[str, str | None]
    tools: list[Tool]
    cache: str


def describe_machine(device: str | None = None, *, roofline: bool = False) -> Machine:
    """With `roofline`, it also measures the card's ceilings, if there is a card."""
    where = choose_device(device)
    on_gpu = where.type == "cuda"
    no_card = "the CPU was chosen" if torch.cuda.is_available() else why_no_gpu()
    return Machine(
        device=str(where),
        card=describe_card(where) if on_gpu else None,
        no_card=None if on_gpu else no_card,
        free_bytes=torch.cuda.mem_get_info(where)[0] if on_gpu else None,
        ceilings=measure_ceilings(where) if on_gpu and roofline else None,
        versions=software_versions(),
        tools=[Tool(name, purpose, find(), cure) for name, purpose, find, cure in _TOOLS],
        cache=str(cache_root()),
    )


def _find_nvrtc() -> str | None:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (RuntimeError, OSError):
        return None


def _find_module(name: str) -> str | None:
    spec = util.find_spec(name)
    return None if spec is None else spec.origin


_TOOLS: tuple[tuple[str, str, Callable[[], str | None], str], ...] = (
    ("NVRTC", "the operators", _find_nvrtc, "pip install nvidia-cuda-nvrtc"),
    (
        "nvcc",
        "load_inline solutions",
        partial(shutil.which, "nvcc"),
        "pip install nvidia-cuda-nvcc",
    ),
    (
        "Triton",
        "torch.compile, Triton solutions",
        partial(_find_module, "triton"),
        "pip install triton",
    ),
)
