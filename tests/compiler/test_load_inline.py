import contextlib
import inspect
import re
import time

import psutil
import pytest
import torch
from torch.utils import cpp_extension

from warpsmith.common.source import Source
from warpsmith.compiler import CompileError, inline, load_inline
from warpsmith.compiler.build import build
from warpsmith.compiler.parse.cpp import Code
from warpsmith.compiler.parse.extension import Extension
from warpsmith.compiler.shim import aten_codegen
from warpsmith.compiler.toolchain import commands, discovery
from warpsmith.compiler.toolchain.options import BuildOptions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cxx")]


def test_the_parameters_and_flags_are_pytorchs():
    ours, theirs = (inspect.signature(f).parameters for f in (Extension, cpp_extension.load_inline))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]
    assert commands.NVCC_FLAGS == cpp_extension.COMMON_NVCC_FLAGS


def test_one_name_never_collides():
    def load(number):
        code = f"int next() {{ static int n = {number}; return n++; }}"
        return load_inline("twin", code, functions="next")

    first, second = load(10), load(20)
    assert [module.next() // 10 for module in (first, second, load(10))] == [1, 2, 1]
    assert load(20).__warpsmith_build__.cached


def test_flags_as_a_shell_reads_them():
    flags = ["", "-O2 -DTWO=2", "'-DTHREE=(1 + 2)'"]
    module = load_inline(
        "flags",
        ["int f()", "{ return TWO * THREE; }"],
        functions={"f": "Six."},
        extra_cflags=flags,
        extra_ldflags=[""],
    )
    assert (module.f(), module.__name__) == (6, "flags")
    assert "Six." in module.f.__doc__


def test_a_changed_header_is_built_again(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    for number in (1, 2):
        (tmp_path / "inner.h").write_text(f"auto f(at::Tensor x) {{ return x.add({number}); }}")
        module = load_inline(
            "header", '#include "outer.h"', functions=["f"], extra_include_paths=[str(tmp_path)]
        )
        assert module.f(torch.zeros(())) == number


def test_what_the_shim_headers_lack_takes_the_stock_route():
    code = """
    #include <pybind11/pybind11.h>
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.attr("answer") = NUMBER; }
    """
    for number in (1, 2):
        module = load_inline(
            "lacking", code.replace("NUMBER", str(number)), no_implicit_headers=True
        )
        assert module.answer == number
        assert module.__warpsmith_build__.route == "stock"
        assert "attr" in module.__warpsmith_build__.reason


def test_an_error_is_placed_in_the_calling_file():
    code = """
    int f() {
      return undefined_name;
    }
    """
    with pytest.raises(RuntimeError) as caught:
        load_inline("broken", code, functions=["f"])
    assert caught.value.diagnostics[0].text == "return undefined_name;"
    assert caught.value.diagnostics[0].line == inspect.currentframe().f_lineno - 6


def test_interception(monkeypatch):
    monkeypatch.setattr(inline, "_interception", None)
    monkeypatch.setattr(cpp_extension, "load_inline", cpp_extension.load_inline)
    source = Source(
        "from torch.utils.cpp_extension import load_inline\n"
        f"code = 'long f() {{ return {time.time_ns()}; }}'\n"
        "for _ in range(2): load_inline('hooked', code, functions='f')\n"
        "load_inline('hooked', 'int f() { return 1 }', functions='f')"
    )
    pauses = []
    builds = inline.intercept(
        source, while_building=lambda: contextlib.nullcontext(pauses.append(1))
    )
    with pytest.raises(CompileError, match="line 4: expected ';'"):
        exec(compile(source.text, source.filename, "exec"), {})
    assert [(item.route, item.cached) for item in builds] == [("fast", False), ("fast", True)]
    assert pauses


def test_a_timeout_leaves_no_compiler_running(empty_cache):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(TimeoutError):
        build(
            Extension("slow", "", functions=[]), BuildOptions(True, deadline=time.monotonic() + 0.5)
        )
    assert set(psutil.Process().children(recursive=True)) <= before


def test_every_operator_that_is_written_compiles():
    include = discovery.find_torch().include
    names = {file.stem for file in (include / "ATen/ops").glob("[a-z]*.h")}
    names = {name for name in names if not re.search(r"_(ops|native|dispatch|meta)$", name)}
    # Mentions in a macro are enough to have them written.
    calls = " ".join(f"{n}() {n}_() {n}_out() x.{n}() x.{n}_()" for n in sorted(names))
    written = aten_codegen.write(include, *aten_codegen.names_called(Code(calls)))
    assert written[aten_codegen.OPERATORS].count("inline") > 2000
    extension = Extension("all", f"#define MENTIONS {calls}", functions=[])
    assert build(extension, BuildOptions(deadline=time.monotonic() + 300)).route == "fast"
