"""The arguments of one `load_inline` call, and the files that PyTorch would make of them."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from warpsmith.compiler.parse.cpp import Code

CPP, CUDA = "main.cpp", "cuda.cu"
_ARGUMENT = {CPP: "cpp_sources", CUDA: "cuda_sources"}

Sources = str | Sequence[str]
Flags = Sequence[str] | None


@dataclass(frozen=True)
class Extension:
    """Its fields are the parameters of `torch.utils.cpp_extension.load_inline`, in their order."""

    name: str
    cpp_sources: Sources
    cuda_sources: Sources | None = None
    sycl_sources: Sources | None = None
    functions: str | list[str] | Mapping[str, str] | None = None
    extra_cflags: Flags = None
    extra_cuda_cflags: Flags = None
    extra_sycl_cflags: Flags = None
    extra_ldflags: Flags = None
    extra_include_paths: Flags = None
    build_directory: str | Path | None = None
    verbose: bool = False
    with_cuda: bool | None = None
    with_sycl: bool | None = None
    is_python_module: bool = True
    with_pytorch_error_handling: bool = True
    keep_intermediates: bool = True
    use_pch: bool = False
    no_implicit_headers: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w{1,200}", self.name, re.ASCII):
            raise ValueError(f"'name' may hold only letters, digits and '_', but was {self.name!r}")
        if not isinstance(self.functions, str | list | dict | None):
            raise ValueError(
                f"Expected 'functions' to be a list or dict, but was {type(self.functions)}"
            )
        if not all(isinstance(name, str) for name in self.functions or []):
            raise TypeError("Expected 'functions' to hold only strings")
        if not isinstance(self.build_directory, str | os.PathLike | None):
            raise TypeError("Expected 'build_directory' to be a path")
        if self.cpp_sources is None:
            raise TypeError("Expected 'cpp_sources' to be a string or a list of them, not None")
        for field, value in vars(self).items():
            if value and field.startswith("extra_") and isinstance(value, str):
                raise TypeError(f"Expected '{field}' to be a list: write [{value!r}]")
            textual = field.startswith("extra_") or field.endswith("_sources")
            if value and textual and not all(isinstance(item, str) for item in _listed(value)):
                raise TypeError(f"Expected '{field}' to hold only strings")
        if any("\0" in flag for flag in [*self.cflags, *self.cuda_cflags, *self.ldflags]):
            raise ValueError("A flag holds a null character")

    def to_json(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return fields | {"build_directory": self.build_directory and str(self.build_directory)}

    @property
    def has_cuda_unit(self) -> bool:
        return any(map(is_cuda, self.units))

    @property
    def needs_cuda(self) -> bool:
        return self.has_cuda_unit or bool(self.with_cuda)

    @property
    def cflags(self) -> list[str]:
        return _words(self.extra_cflags)

    @property
    def cuda_cflags(self) -> list[str]:
        return _words(self.extra_cuda_cflags)

    @property
    def ldflags(self) -> list[str]:
        return _words(self.extra_ldflags)

    @property
    def arch_flag(self) -> str | None:
        """The first flag by which the solution chooses its own architecture."""
        pattern = r"--?(arch|gpu-architecture|gencode|generate-code)\b"
        return next((flag for flag in self.cuda_cflags if re.match(pattern, flag)), None)

    @property
    def exports(self) -> Mapping[str, str]:
        """The name and the docstring of each function in `functions`."""
        if isinstance(self.functions, Mapping):
            return self.functions
        return {name: name for name in _listed(self.functions or [])}

    @cached_property
    def units(self) -> dict[str, Code]:
        """The files to compile, by name, less the bindings that `functions` asks for."""
        implicit = {CPP: ["torch/extension.h"], CUDA: ["torch/types.h", "cuda.h", "cuda_runtime.h"]}
        given = {CPP: self.cpp_sources} | ({CUDA: self.cuda_sources} if self.cuda_sources else {})
        units = {}
        for file, sources in given.items():
            headers = [] if self.no_implicit_headers else implicit[file]
            text = "\n".join([*(f"#include <{name}>" for name in headers), *_listed(sources)])
            units[file] = Code(re.sub(r"\r\n?", "\n", text))
        return units

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The file of each unit that has one."""
        return {}

    @cached_property
    def header_paths(self) -> dict[str, Path]:
        """Numbered, since errors are cached by content and so must hold no path."""
        return {f"header {number}": path for number, path in enumerate(self.headers)}

    def code(self, file: str) -> Code:
        """Of a unit, or of one of `header_paths`."""
        return self.units.get(file) or self.headers[self.header_paths[file]]

    def label(self, file: str) -> str:
        """What its author calls a unit or a header."""
        path = self.paths.get(file) or self.header_paths.get(file)
        return path.name if path else _ARGUMENT[file]

    def text(self, file: str) -> str:
        """What the compiler reads."""
        if file != CPP or self.functions is None:
            return self.units[file].text
        wrap = "torch::wrap_pybind_function({})" if self.with_pytorch_error_handling else "{}"
        rows = (f'm.def("{f}", {wrap.format(f)}, "{doc}");' for f, doc in self.exports.items())
        return "\n".join(
            [self.units[CPP].text, "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *rows, "}"]
        )

    def is_compiled(self, file: str, line: int) -> bool:
        """Whether a line is sure to count: not under an #if, nor in a macro that nothing uses."""
        code = self.code(file)
        macro = code.macro_at(line)
        return line not in code.conditional and not (macro and self.everything.words[macro] == 1)

    def export_at(self, file: str | None, line: int) -> str | None:
        """The function that a line of the generated bindings binds."""
        if file != CPP or not self.exports:
            return None
        index = line - self.units[CPP].text.count("\n") - 3
        return list(self.exports)[index] if 0 <= index < len(self.exports) else None

    @cached_property
    def include_folders(self) -> list[Path]:
        folders = [*(self.extra_include_paths or []), *filter(None, [self.build_directory])]
        return [Path(str(folder).strip()).absolute() for folder in folders]

    @cached_property
    def headers(self) -> dict[Path, Code]:
        """The solution's own header files, as far as its includes lead."""
        flags = "\0".join(["", *self.cflags, *self.cuda_cflags])
        named = re.findall(r"\0(?:-I|-isystem|-iquote|--include-path)[=\0]?([^\0]+)", flags)
        folders = [*self.include_folders, *map(Path, named)]
        forced = re.findall(r"\0(?:-include|--pre-include)[=\0]([^\0]+)", flags)
        nowhere = Path("/nonexistent/file")
        wanted = [(name, nowhere.parent) for name in forced]
        for file, code in self.units.items():
            wanted += [(name, self.paths.get(file, nowhere).parent) for name in code.includes]
        found: dict[Path, Code] = {}
        while wanted:
            name, beside = wanted.pop()
            paths = (folder / name for folder in [beside, *folders])
            path = next((path.resolve() for path in paths if _is_file(path)), None)
            if path and path not in found:
                found[path] = Code(path.read_text(errors="replace"))
                wanted += [(name, path.parent) for name in found[path].includes]
        return found

    @cached_property
    def everything(self) -> Code:
        """All the code that the solution's author wrote or brought."""
        return Code("\n".join(c.text for c in [*self.units.values(), *self.headers.values()]))

    def content(self) -> object:
        """All that decides what is built, as JSON."""
        linked = [Path(flag) for flag in self.ldflags if _is_file(Path(flag))]
        folders = [Path(flag[2:]) for flag in self.ldflags if flag.startswith("-L")]
        archives = [f"lib{flag[2:]}.a" for flag in self.ldflags if flag.startswith("-l")]
        linked += filter(_is_file, (folder / name for folder in folders for name in archives))
        return [
            [self.name, self.needs_cuda, self.is_python_module],
            {file: self.text(file) for file in self.units},
            [self.cflags, self.cuda_cflags, self.ldflags, self.extra_include_paths or []],
            [code.text for code in self.headers.values()],
            [(file.stat().st_mtime_ns, file.stat().st_size) for file in linked],
        ]


def is_cuda(file: str) -> bool:
    return file.endswith(".cu")


def _listed(value: Sources) -> Sequence[str]:
    return value if isinstance(value, list | tuple) else [value]  # type: ignore[list-item]


def _words(flags: Flags) -> list[str]:
    """PyTorch passes flags through a shell: "" is no flag, and "-O3 -g" is two."""
    try:
        return shlex.split(" ".join(flags or []))
    except ValueError as error:
        raise ValueError(f"{error} in the flags {flags}") from None


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # The text may be no path at all.
        return False
