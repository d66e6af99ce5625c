import json
import os
import subprocess
import sys
import types

import pytest
from typer.testing import CliRunner

from warpsmith.cli import app
from warpsmith.common.source import Source
from warpsmith.compiler import sass
from warpsmith.compiler.dry_import import is_plain
from warpsmith.compiler.parse.load_inline_calls import find_calls
from warpsmith.compiler.solution import compile_solution, prebuild
from warpsmith.compiler.toolchain import discovery

pytestmark = pytest.mark.slow

HEAD = "import torch\nfrom torch.utils.cpp_extension import load_inline\n"
MODEL = "class ModelNew(torch.nn.Module):\n    pass\n"
KERNELS = """
#include <mma.h>
__global__ void wide(const float4* x, float4* y) { y[threadIdx.x] = x[threadIdx.x]; }
__global__ void product(const half* a, float* c) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0), load_matrix_sync(left, a, 16), load_matrix_sync(right, a, 16);
  mma_sync(sum, left, right, sum), store_matrix_sync(c, sum, 16, mem_row_major);
}
template <int N> __global__ void __launch_bounds__(1024, 2) spilling(volatile float* x) {
  __shared__ float tile[256];
  float held[N];
  _Pragma("unroll") for (int i = 0; i < N; ++i) held[i] = x[i];
  tile[threadIdx.x] = held[0], __syncthreads();
  _Pragma("unroll") for (int i = 0; i < N; ++i) x[i] = held[N - 1 - i] + tile[1];
}
template __global__ void spilling<64>(volatile float*);
"""


@pytest.fixture
def run(tmp_path):
    def run(command, source, *options):
        (path := tmp_path / "a solutión.py").write_text(source.text)
        return CliRunner().invoke(app, [command, str(path), *options])

    return run


def test_compile_reports_the_kernels(nvcc, run, solution):
    result = run("compile", solution(), "--arch", "sm_80", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["format"], report["status"]) == (0, 1, "pass")
    assert (report["route"], report["diagnostics"], report["warnings"]) == ("fast", [], [])
    [kernel] = report["builds"][0]["kernels"]
    assert (kernel["name"], kernel["arch"]) == ("kernel", "sm_80")
    assert 0 < kernel["registers"] < 32
    assert "from the cache" in run("compile", solution(), "--arch", "8.0").stdout


@pytest.mark.parametrize(
    ("flag", "arch", "warned"),
    [("-Xcompiler=-march=native", "sm_90", []), ("-arch=sm_80", "sm_80", [18])],
)
def test_the_arch_is_built_for_or_else_it_is_said(nvcc, solution, flag, arch, warned):
    source = solution(call=f"functions='run', extra_cuda_cflags=[{flag!r}]")
    report = compile_solution(source, "sm_90")
    assert [kernel.arch for kernel in report.builds[0].kernels] == [arch]
    assert [warning.line for warning in report.warnings] == warned


def test_the_log_comes_only_on_request(nvcc, run, solution):
    source = solution(kernel="y[i] = CUDART_INF_F;")
    short, full = run("compile", source), run("compile", source, "--log")
    assert (short.exit_code, full.exit_code) == (1, 1)
    assert "cuda.cu(" in full.stdout
    assert "cuda.cu" not in short.stdout


def test_usage_errors(nvcc, run, solution):
    for result, words in [
        (run("compile", solution(), "--arch", "hopper"), "sm_90"),
        (run("compile", solution(), "--arch", "sm_80a"), "starts at sm_90"),
        (run("disassemble", solution(), "--arch", "sm_90f"), "starts at sm_100"),
        (run("lint", solution(), "--problem", "nowhere.py"), "Can't read"),
    ]:
        assert (result.exit_code, result.stdout) == (2, "")
        assert words in result.stderr


def test_no_nvcc_is_not_the_solutions_fault(cxx, solution, monkeypatch):
    monkeypatch.setattr(discovery.shutil, "which", lambda name, **_: name != "nvcc" and name)
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    report = compile_solution(solution(), run=False)
    assert report.status == "unavailable"
    assert 'pip install ".[nvcc]"' in report.message


def test_lint_imports_no_torch(tmp_path, solution):
    (path := tmp_path / "solution.py").write_text(solution(cpp="").text)
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "warpsmith", "lint", path, "--json"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, json.loads(result.stdout)["diagnostics"][0]["line"]) == (1, 18)
    assert "| torch" not in result.stderr.replace("  ", "")


def test_several_calls_and_one_that_needs_the_constructors_arguments(cxx):
    source = Source(
        f"{HEAD}first = load_inline('first', 'void f() {{}}', functions='f')\n"
        "class ModelNew(torch.nn.Module):\n"
        "    def __init__(self, n):\n"
        "        load_inline('second', f'int g() {{ return {n}; }}', functions='g')\n"
    )
    problem = Source("def get_init_inputs():\n    return [3]")
    assert [b.name for b in compile_solution(source, problem=problem).builds] == ["first", "second"]
    alone = compile_solution(source, run=False)
    assert [warning.line for warning in alone.warnings] == [6]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("import nothing_of_this_name", "compile_error", "line 3: ModuleNotFoundError"),
        ("import torch.nn.functionl", "compile_error", "line 3: ModuleNotFoundError"),
        ("from torch.nn import Modul", "compile_error", "line 3: ImportError"),
        ("class Block(torch.nn.module): pass", "compile_error", "line 3: AttributeError"),
        ("open('kernel.cu')", "compile_error", "Path(__file__).parent"),
        ("def f(x: Tensor): pass", "compile_error", "line 3: NameError"),
        ("import os; os._exit(0)", "compile_error", "ended the process"),
        ("torch.ones(1, device='cuda')", "pass", "needs a GPU"),
    ],
)
def test_what_only_an_import_shows(line, status, words):
    report = compile_solution(Source(f"{HEAD}{line}\n{MODEL}"))
    assert report.status == status
    assert words in report.summary()


def test_a_plain_file_is_not_run(solution):
    source = solution()
    assert is_plain(source, find_calls(source))


def test_an_import_that_hangs():
    assert compile_solution(Source(f"{HEAD}{MODEL}while 1: pass"), timeout=1).status == "timeout"


def test_prebuild_runs_nothing_and_leaves_caught_errors(cxx):
    broken = "load_inline('name', 'int f() { return 1 }', functions='f')"
    assert prebuild(Source(f"raise SystemExit\ntry: {broken}\nexcept Exception: pass")) == []


def test_a_call_that_runs_late_or_is_caught_still_shows_its_error(cxx):
    broken = "load_inline('name', 'int f() { return 1 }', functions='f')"
    lazy = compile_solution(Source(f"{HEAD}def get():\n    {broken}\n{MODEL}"), run=False)
    assert (lazy.status, lazy.diagnostics[0].line) == ("compile_error", 4)
    spare = "load_inline('first', 'void f() {}', functions='f')"
    caught = compile_solution(Source(f"{HEAD}try: {broken}\nexcept Exception: {spare}\n{MODEL}"))
    assert (caught.status, [warning.line for warning in caught.warnings]) == ("pass", [3])


def test_disassembly(disassembler, run):
    source = Source(f"{HEAD}load_inline('k', '', {KERNELS!r}, functions=[])\n{MODEL}")
    product, spilling, wide = sass.disassemble(source, "sm_90", run=False).kernels
    assert (wide.global_loads, wide.global_stores) == ({"128": 1}, {"128": 1})
    assert (wide.tensor_core, wide.local_loads, wide.kernel.spill_store_bytes) == ({}, 0, 0)
    assert product.tensor_core == {"HMMA.16816.F32": 2}
    assert (spilling.kernel.name, spilling.kernel.shared_bytes) == ("spilling<64>", 1024)
    assert min(spilling.local_loads, spilling.local_stores, spilling.kernel.spill_store_bytes) > 0
    assert sum(spilling.mix.values()) == spilling.instructions == len(spilling.sass.splitlines())
    text = run("disassemble", source, "--arch", "sm_90", "--no-import", "--kernel", "wide").stdout
    assert "1 × 128 bit" in text
    assert "LDG.E.128" in text
    assert "HMMA" not in text


def test_a_gpu_that_nvcc_has_dropped_does_not_block_the_others(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(discovery, "_local_arches", lambda: ("sm_35", "sm_90"))
    monkeypatch.setattr(discovery, "find_tool", str)
    monkeypatch.setattr(discovery, "_ask", lambda *_: "sm_80 sm_90")
    assert discovery.arch_flags(None) == ["-gencode=arch=compute_90,code=sm_90"]


def test_the_standard_is_the_one_that_pytorch_builds_with(monkeypatch, tmp_path):
    (tmp_path / "torch/utils").mkdir(parents=True)
    (tmp_path / "torch/version.py").write_text("cuda = None")
    (tmp_path / "torch/utils/cpp_extension.py").write_text(
        "    >>> extra_compile_args={'cxx': ['-std=c++20']}\n"
        "    cflags = common_cflags + ['-fPIC', '-std=c++17']\n"
    )
    spec = types.SimpleNamespace(origin=tmp_path / "torch/__init__.py")
    monkeypatch.setattr(discovery.importlib.util, "find_spec", lambda _: spec)
    assert discovery.find_torch.__wrapped__().standard == "-std=c++17"
