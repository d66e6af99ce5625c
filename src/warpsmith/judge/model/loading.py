"""Runs a problem's or a solution's file, and sets up its model the same way in every process."""

import contextlib
import hashlib
import linecache
import random
import sys
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from warpsmith.common import checkout
from warpsmith.common.source import Source
from warpsmith.judge.job import Options, Precision
from warpsmith.judge.model import cpp_model
from warpsmith.judge.verdict import Failure, Status

DTYPES = {
    Precision.FP32: torch.float32,
    Precision.FP16: torch.float16,
    Precision.BF16: torch.bfloat16,
}


def execute(source: Source, name: str, inherited: Mapping[str, object] = {}) -> types.ModuleType:
    """Runs the code as module `name`, which starts with the `inherited` names."""
    module = types.ModuleType(name)
    vars(module).update(inherited)
    module.__file__ = source.filename
    sys.modules[name] = module
    sys.dont_write_bytecode = True  # The user's folder stays as it is.
    if source.path is not None:
        _look_beside(source.path.parent)
        if source.path.is_symlink():
            _look_beside(source.path.resolve().parent)
    vars(module).update(checkout.supply_helpers(source))
    if helpers := checkout.find_helpers(source.path):
        _folders.add(str(helpers.parent))
    # Triton and TorchScript read a function's source. An entry with no time never goes stale.
    lines = [f"{line}\n" for line in source.lines]
    linecache.cache[source.filename] = (len(source.text), None, lines, source.filename)
    exec(compile(source.parse(), source.filename, "exec", dont_inherit=True), vars(module))
    return module


def _look_beside(folder: Path) -> None:
    """Lets a file import its neighbours, though never in place of an installed module."""
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    earlier = [entry for entry in sys.path if entry in _folders]
    sys.path.insert(sys.path.index(earlier[0]) if earlier else len(sys.path), str(folder))
    # The problem's `helper` must not stand in for the solution's.
    theirs = {_package(name) for name in _modules_from(earlier)} - {checkout.PACKAGE}
    rivals = {top for top in theirs if (folder / f"{top}.py").is_file() or (folder / top).is_dir()}
    for name in [name for name in sys.modules if _package(name) in rivals]:
        del sys.modules[name]
    _folders.add(str(folder))


_folders: set[str] = set()


def helpers_digest() -> str:
    """Of the modules that this process has imported from beside its files."""
    digest = hashlib.sha256()
    for name, file in sorted(_modules_from(_folders).items()):
        with contextlib.suppress(OSError):
            digest.update(name.encode() + b"\0" + Path(file).read_bytes())
    return digest.hexdigest()


def _modules_from(folders: Collection[str]) -> dict[str, str]:
    """The file of each module that was found through one of the folders."""
    found, homes = {}, tuple(folders)
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if not file.startswith(homes):  # Nearly all, and each job comes here.
            continue
        stems = [Path(folder, *name.split(".")) for folder in folders]
        if any(file.startswith((f"{stem}.", f"{stem}/__init__.")) for stem in stems):
            found[name] = file
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)
    else:
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def set_tf32(options: Options) -> None:
    """Without `tf32`, PyTorch's defaults stay: TF32 in cuDNN, and not in matrix products."""
    if options.tf32:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True


def forced_dtype(options: Options) -> torch.dtype | None:
    """The dtype that floats are cast to. None leaves them as the problem made them."""
    if options.strict and options.precision is Precision.FP32:
        return None
    return DTYPES[options.precision]


def cast(nest: Any, dtype: torch.dtype | None, device: torch.device | None = None) -> Any:
    """Moves every tensor of a nest, and casts the floats among them."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        return moved.resolve_conj().resolve_neg().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, nest)


def import_problem(source: Source, seed: int) -> tuple[types.ModuleType, list[Any]]:
    """The problem's module, and the arguments of its model's constructor."""
    seed_everything(seed)
    problem = execute(source, "warpsmith_problem")
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not callable(getattr(problem, name, None)):
            message = (
                f"The problem defines no {name}. It needs Model, get_inputs and get_init_inputs."
            )
            raise Failure(Status.BAD_PROBLEM, message)
    seed_everything(seed)
    return problem, as_arguments(problem.get_init_inputs(), "get_init_inputs")


def import_solution(source: Source, problem: types.ModuleType) -> Any:
    """The solution's `ModelNew`. Its file starts with the problem's names."""
    if source.is_cpp:
        return cpp_model.model_class(source, problem.Model)
    names = {k: v for k, v in vars(problem).items() if k != "ModelNew" and k[:2] != "__"}
    solution = execute(source, "warpsmith_solution", names)
    if not callable(getattr(solution, "ModelNew", None)):
        hint = "Define class ModelNew(nn.Module), with the constructor and forward of Model."
        fault = source.at(None, "The solution defines no ModelNew.", hint)
        raise Failure(Status.COMPILE_ERROR, fault.message, [fault])
    return solution.ModelNew


def as_arguments(values: object, maker: str) -> list[Any]:
    if not isinstance(values, list | tuple):
        message = f"{maker}() must return a list of arguments, not a {type(values).__name__}."
        raise Failure(Status.BAD_PROBLEM, message)
    return list(values)


def construct(model_class: Any, arguments: list[Any], seed: int) -> Any:
    seed_everything(seed)
    with torch.no_grad():
        return model_class(*arguments)


def place(model: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    if not isinstance(model, torch.nn.Module):
        return model
    model.to(device)
    if dtype is not None:  # Not `to`, which would also cast complex weights.
        model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return model
