"""Finds the compilers and PyTorch's files, without importing torch or touching a GPU."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.common.report import UsageError
from warpsmith.compiler.toolchain.process import output_of

DEFAULT_ARCH = "sm_90"
PYTHON_ABI = sysconfig.get_config_var("SOABI")
INSTALL_NVCC = 'Install the CUDA toolkit, or in your clone of Warpsmith: pip install ".[nvcc]"'

_FIRST_WITH_SUFFIX = {"a": 9, "f": 10}
_NAMED_ARCHES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


class ArchError(UsageError):
    """The architecture asked for is not one that nvcc builds for."""


@dataclass(frozen=True)
class Torch:
    root: Path
    identity: str
    has_cuda: bool
    standard: str
    """The `-std` flag that this version gives to extensions."""

    @property
    def include(self) -> Path:
        return self.root / "include"

    @property
    def include_folders(self) -> list[Path]:
        python = Path(sysconfig.get_path("include", scheme="posix_prefix"))
        return [self.include, self.include / "torch/csrc/api/include", python]


@dataclass(frozen=True)
class Cuda:
    nvcc: str
    identity: str
    homes: tuple[Path, ...]
    """The toolkit, and then NVIDIA's wheels of its version, which may hold libraries it lacks."""

    def folders(self, *names: str) -> list[Path]:
        found = (home / name for home in self.homes for name in names)
        return [folder for folder in found if folder.is_dir() and folder.parent != Path("/usr")]


@cache
def find_torch() -> Torch:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ToolchainError("PyTorch is not installed: pip install torch")
    root = Path(spec.origin).parent
    version = (root / "version.py").read_text()
    builder = (root / "utils/cpp_extension.py").read_text(encoding="utf-8")
    # Its docstrings give other standards as examples.
    used = re.search(r"^ +(?:common_)?cflags \+?= .*(-std=c\+\+\d\d)", builder, re.M)
    standard = used[1] if used else "-std=c++20"
    return Torch(root, version, bool(re.search(r"^cuda\b.*= *['\"]", version, re.M)), standard)


def find_cxx() -> tuple[list[str], str]:
    """The command of the C++ compiler, and its version."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise ToolchainError(f"No C++ compiler ({command[0]}) was found. Install g++, or set CXX.")
    return command, _ask(*command, "--version")


def find_cuda() -> Cuda:
    nvcc = find_tool("nvcc")
    version = _ask(nvcc, "--version")
    major = re.search(r"release (\d+)", version)
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    wheels = [Path(root, f"cu{major[1]}") for root in roots if major]
    return Cuda(nvcc, version, tuple(dict.fromkeys([_home_of(nvcc), *wheels])))


def find_tool(name: str) -> str:
    """A program of the toolkit that PyTorch would build with, else of NVIDIA's wheels or conda.

    `cuda.pathfinder` comes second because it ignores the PATH, and prefers a wheel to CUDA_HOME.
    """
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [*([f"{chosen}/bin"] if chosen else []), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return str(Path(found).absolute())
    from cuda.pathfinder import find_nvidia_binary_utility

    if found := find_nvidia_binary_utility(name):
        return str(found)
    raise ToolchainError(f"{name} was not found. {INSTALL_NVCC}")


def arch_flags(arch: str | None) -> list[str]:
    """nvcc's flags for `arch`, else for TORCH_CUDA_ARCH_LIST, else for the local GPUs."""
    listed = arch or os.environ.get("TORCH_CUDA_ARCH_LIST") or "native"
    supported = _ask(find_tool("nvcc"), "--list-gpu-code").split()
    if listed == "native":
        local = _local_arches()
        # A GPU that nvcc has dropped must not keep the others from their builds.
        listed = " ".join([each for each in local if each in supported] or local) or DEFAULT_ARCH
    listed = re.sub(r"[A-Z][a-z]+", lambda name: _NAMED_ARCHES.get(name[0], name[0]), listed)
    flags = set()
    for item in re.split(r"[ ;,]+", listed.strip(" ;,")):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)([af]?)(\+PTX)?", item)
        if not match or f"sm_{match[1]}{match[2]}" not in supported:
            message = f"This nvcc can't build for {item!r}. It knows {', '.join(supported)}."
            raise ArchError(message) if arch else ToolchainError(message)
        if match[3] and int(match[1]) < (first := _FIRST_WITH_SUFFIX[match[3]]):
            message = f"There is no {item!r}: the suffix {match[3]} starts at sm_{first}0."
            raise ArchError(message) if arch else ToolchainError(message)
        number = "".join(match.group(1, 2, 3))
        flags.add(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[4]:
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    return sorted(flags)


def demangle(names: list[str]) -> list[str]:
    if not names or not shutil.which("c++filt"):
        return names
    return output_of("c++filt", *names).splitlines()


@cache
def _ask(*command: str) -> str:
    return output_of(*command)


@cache
def _home_of(nvcc: str) -> Path:
    """Asks nvcc itself, since the one on the path may be a script that calls the real one."""
    plan = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True)
    here = re.search(r"^#\$ _HERE_=(.*)", plan.stderr, re.M)
    return (Path(here[1]) if here else Path(nvcc).parent).resolve().parent


@cache
def _local_arches() -> tuple[str, ...]:
    """By NVML, which unlike CUDA makes no context, and sees hidden GPUs too."""
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        found = {pynvml.nvmlDeviceGetCudaComputeCapability(gpu) for gpu in gpus}
    except pynvml.NVMLError:
        return ()
    return tuple(f"sm_{major}{minor}" for major, minor in sorted(found))
