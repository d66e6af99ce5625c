"""What the fast route covers, and the headers that it puts in the place of PyTorch's."""

import re
from pathlib import Path

from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.shim import aten_codegen
from warpsmith.compiler.toolchain.discovery import Torch

INCLUDE = Path(__file__).parent / "include"

SHIMMED = {
    "torch/extension.h": ["tensor.h", "bind.h"],
    "torch/torch.h": ["tensor.h", "bind.h"],
    "torch/all.h": ["tensor.h"],
    "torch/types.h": ["tensor.h"],
    "ATen/ATen.h": ["tensor.h"],
    "ATen/AccumulateType.h": ["accumulate.h"],
    "ATen/Dispatch.h": ["dispatch.h"],
    "ATen/cuda/CUDAContext.h": ["cuda_context.h"],
    "ATen/cuda/Exceptions.h": ["cuda_context.h"],
    "c10/cuda/CUDAException.h": ["cuda_check.h"],
    "c10/cuda/CUDAGuard.h": ["cuda_guard.h"],
    "c10/cuda/CUDAStream.h": ["cuda_stream.h"],
    "c10/util/Exception.h": ["core.h"],
    "pybind11/pybind11.h": ["bind.h"],
    "pybind11/stl.h": ["bind.h"],
}
# These are quick to parse and need no library, so the real ones serve.
_LIGHT = {"c10/macros/Macros.h", "c10/util/BFloat16.h", "c10/util/Half.h", "torch/version.h"}

_TORCH_MACRO = re.compile(r"\b(?:_?TORCH|_?AT|C10|CAFFE2?|PYBIND11|PY)_\w+")
_UNCOVERED = re.compile(
    r"\b(?:torch::(?:nn|autograd|indexing)|py::(?:object|list|dict|class_)|TORCH_LIBRARY\w*"
    r"|getCurrentCUDABlas\w*Handle)\b"
)
_LINKED = re.compile(r"^-l|\.(a|o|so)\b")
_KNOWN_LIBRARY = re.compile(r"-l(cu\w+|nv\w+|nccl|m|dl|rt|gomp|pthread)")
_LEAN_STD = (
    r"vector|optional|nullopt|tuple|make_tuple|tie|get|pair|make_pair|move|swap|min|max|size_t"
    r"|numeric_limits|u?int\d+_t|f?abs|sqrt|pow|exp|log|ceil|floor|is_same(_v)?|conditional(_t)?"
)
_FEATURES = {
    "WARPSMITH_FULL_STD": rf"\bstd::(?!({_LEAN_STD})\b)|\bnamespace\s+std\b",
    "WARPSMITH_TORCH_HALF": r"\bk?(Half|BFloat16)\b|\bkF(loat)?16\b|_AND_HALF\b",
    "WARPSMITH_CUDA_HALF": r"half|bfloat16|FP16|BF16",
}


def obstacles(extension: Extension, torch: Torch) -> dict[str, str]:
    """Each reason why the fast route is not worth trying, with the text that gives it."""
    code, found = extension.everything, {}
    if not extension.is_python_module:
        found["is_python_module=False"] = ""
    for flag in extension.ldflags:  # It may have been compiled against the real at::Tensor.
        if _LINKED.search(flag) and not _KNOWN_LIBRARY.fullmatch(flag):
            found[f"it links {Path(flag).name}"] = ""
    for name in code.includes:
        covered = name in SHIMMED or name in _LIGHT
        if not covered and any((folder / name[:250]).is_file() for folder in torch.include_folders):
            found[f"it includes <{name}>"] = name
    # Such a test would quietly come out otherwise under the shim headers.
    for condition in re.findall(r"^[ \t]*#[ \t]*(?:el)?if.*", code.bare, re.MULTILINE):
        for macro in _TORCH_MACRO.findall(condition):
            if macro not in code.macros and macro != "TORCH_EXTENSION_NAME":
                found[f"it tests the macro {macro}"] = macro
    return found | {f"it uses {name}": name for name in _UNCOVERED.findall(code.bare)}


def write_headers(extension: Extension, torch: Torch, folder: Path) -> None:
    """Fills `folder`, which goes on the include path ahead of PyTorch's."""
    code = extension.everything
    text = "\n".join([code.bare, *extension.cflags, *extension.cuda_cflags])
    wanted = [name for name, pattern in _FEATURES.items() if re.search(pattern, text)]
    files = aten_codegen.write(torch.include, *aten_codegen.names_called(code))
    for name, parts in SHIMMED.items():
        rows = [*(f"#define {name}" for name in wanted), *(f"#include <shim/{p}>" for p in parts)]
        files[name] = "\n".join([*rows, ""])
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    (folder / "shim").symlink_to(INCLUDE)
