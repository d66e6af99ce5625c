"""Extensions whose C++ is in files: those of `load`, and a solution that is a .cu or .cpp file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from warpsmith.common.diagnostics import CompileError
from warpsmith.common.source import Source, read_source
from warpsmith.compiler.parse.cpp import Code
from warpsmith.compiler.parse.extension import Extension, Flags

PathLike = str | os.PathLike[str]

_PRELUDE = "#include <torch/extension.h>\n"
_BINDING = """
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
m.def("forward", torch::wrap_pybind_function(%s::forward));
}"""


@dataclass(frozen=True)
class FileExtension(Extension):
    files: Mapping[str, str] = field(default_factory=dict)
    """The text to compile for each path."""

    @cached_property
    def paths(self) -> dict[str, Path]:
        """Each unit is named after its file, as far as that is safe on a command line."""
        paths: dict[str, Path] = {}
        for path in map(Path, self.files):
            name = re.sub(r"^\W|[^\w.-]", "_", path.name, flags=re.ASCII)
            paths[f"{len(paths)}_{name}" if name in paths else name] = path
        return paths

    @cached_property
    def units(self) -> dict[str, Code]:
        return dict(zip(self.paths, map(Code, self.files.values()), strict=True))


def extension_from_json(fields: Mapping[str, Any]) -> Extension:
    return FileExtension(**fields) if "files" in fields else Extension(**fields)


def from_load(
    home: Path | None,
    /,
    name: str,
    sources: PathLike | Sequence[PathLike],
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[PathLike] | None = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> FileExtension | None:
    """Takes the arguments of `torch.utils.cpp_extension.load`. None leaves the call to PyTorch.

    A relative path that does not exist is looked for beside `home`, the solution's file, since
    solutions run in an empty folder.
    """

    def find(path: PathLike) -> Path:
        return Path(path).absolute() if not home or Path(path).exists() else home.parent / path

    paths = [find(p) for p in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if is_standalone or with_sycl or any(path.suffix in (".sycl", ".hip") for path in paths):
        return None
    if not paths:
        raise ValueError("Expected 'sources' to name at least one file")
    return FileExtension(
        name,
        "",
        extra_cflags=extra_cflags,
        extra_cuda_cflags=extra_cuda_cflags,
        extra_ldflags=extra_ldflags,
        extra_include_paths=[str(find(path)) for path in extra_include_paths or []],
        verbose=verbose,
        with_cuda=with_cuda,
        is_python_module=is_python_module,
        files={str(path): read_source(path, verbatim=True).text for path in paths},
    )


def from_solution(source: Source) -> tuple[FileExtension, int | None]:
    """The extension of a C++ solution, and the line of its `forward`.

    Raises `CompileError` if there is none for Python to call.
    """
    code = Code(source.text)
    forwards = [f for f in code.functions if f.name == "forward" and f.body]
    forward = min(forwards, key=lambda f: (f.on_device, len(f.namespace)), default=None)
    line = forward.line if forward else None
    module = re.search(r"\bPYBIND11_MODULE\s*\(\s*(\w+)", code.bare)
    name = module[1] if module and module[1] != "TORCH_EXTENSION_NAME" else "solution"
    extension = FileExtension(
        name, "", extra_cflags=["-O3"], files={source.filename: _PRELUDE + source.text}
    )
    everything = extension.everything
    if "PYBIND11_MODULE" in everything.words:
        line = line or (code.line_at(module.start()) if module else None)
        if not re.search(r"\bforward\b", everything.text):
            hint = 'Export the function to call: m.def("forward", &your_function);'
            raise CompileError([source.at(line, "The module has no function forward", hint)])
        return extension, line
    if "forward" not in everything.words or (forward and forward.on_device):
        hint = (
            "Define torch::Tensor forward(...). It takes the inputs, then the model's parameters, "
            "then its buffers."
        )
        message = "The file defines no host function forward"
        raise CompileError([source.at(line, message, hint)])
    binding = _BINDING % (forward.namespace if forward else "")
    files = {source.filename: f"{_PRELUDE}{source.text}\n{binding}"}
    return FileExtension(name, "", extra_cflags=["-O3"], files=files), line
