"""The library that fast builds forward to. It is compiled once against PyTorch's real headers."""

import ctypes
from pathlib import Path

from warpsmith.common.diagnostics import ToolchainError
from warpsmith.compiler.shim.headers import INCLUDE
from warpsmith.compiler.toolchain import cache, discovery, log_parser
from warpsmith.compiler.toolchain.options import BuildOptions
from warpsmith.compiler.toolchain.process import run_all

_SOURCES = Path(__file__).parent / "support_src"
_LIBRARY = "support.so"


def library(options: BuildOptions) -> Path | None:
    """Builds the library if need be. None means that it does not compile with this PyTorch."""
    torch, (cxx, cxx_version) = discovery.find_torch(), discovery.find_cxx()
    parts, folders = ["tensors", "messages", "bindings"], torch.include_folders
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    if cuda_folders := torch.has_cuda and _cuda_include_folders():
        parts, folders = [*parts, "streams"], folders + cuda_folders
        libraries.append("-lc10_cuda")

    def fill(entry: Path) -> None:
        with cache.scratch() as folder:
            # One unit, because nearly all the time goes into the headers that the parts share.
            (folder / "all.cpp").write_text("".join(f"#include <{part}.cpp>\n" for part in parts))
            command = [*cxx, torch.standard, "-O1", "-DNDEBUG", "-fPIC", "-shared", "-w", "-s"]
            command += ["-fvisibility-inlines-hidden", "-fno-semantic-interposition"]
            command += [word for path in [_SOURCES, *folders] for word in ("-isystem", str(path))]
            command += ["all.cpp", f"-L{torch.root / 'lib'}", *libraries, "-o", _LIBRARY]
            [(status, log)] = run_all([command], folder, options.deadline)
            if status:
                log_parser.errors(log)  # Raises if the machine is at fault: that must not be kept.
                (entry / "errors.log").write_text(log)
            else:
                (folder / _LIBRARY).rename(entry / _LIBRARY)

    sources = cache.digest(INCLUDE / "abi.h", *_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp"))
    key = cache.key_of("support", sources, parts, torch.identity, discovery.PYTHON_ABI, cxx_version)
    if not (entry := cache.find(key)):
        with options.while_building():
            entry = cache.make(key, fill, options.deadline)
    return None if (entry / "errors.log").exists() else entry / _LIBRARY


def load(options: BuildOptions) -> ctypes.PyDLL:
    """Loads it globally, so that each module finds its symbols. torch must be imported."""
    while True:
        path = library(options)
        assert path, "a fast build was made for loading, though the support library is broken"
        try:
            return ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            if path.exists():  # Else another process has just evicted it.
                raise ToolchainError(f"The support library does not load: {error}") from None


def _cuda_include_folders() -> list[Path]:
    try:
        return discovery.find_cuda().folders("include") or [Path("/usr/include")]
    except ToolchainError:
        return []  # Solutions in plain C++ still build.
