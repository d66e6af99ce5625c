import pytest

from warpsmith.common.source import Source
from warpsmith.compiler import ToolchainError, build
from warpsmith.compiler.explain import hints
from warpsmith.compiler.explain.hints import Finding
from warpsmith.compiler.explain.source_map import SourceMap
from warpsmith.compiler.parse.extension import CPP, CUDA, Extension
from warpsmith.compiler.parse.load_inline_calls import find_calls
from warpsmith.compiler.shim import fallback, headers
from warpsmith.compiler.shim.torch_symbols import declared_symbols
from warpsmith.compiler.solution import compile_solution
from warpsmith.compiler.toolchain import discovery, log_parser
from warpsmith.compiler.toolchain.commands import Commands

pytestmark = pytest.mark.slow

DECLARED = "torch::Tensor run(torch::Tensor x);"
MODULE = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }'


@pytest.fixture
def never_stock(nvcc, monkeypatch):
    compile_ = build._compile

    def only_fast(extension, commands, entry, fast, deadline):
        assert fast, "this error should not wait for a stock build"
        return compile_(extension, commands, entry, fast, deadline)

    monkeypatch.setattr(build, "_compile", only_fast)


@pytest.mark.parametrize(
    ("changes", "line", "words"),
    [
        ({"cpp": ""}, 18, f"Add to cpp_sources: {DECLARED}"),
        ({"cpp": "torch::Tensor run(torch::Tensor x, int n);"}, 17, f"Declare it as: {DECLARED}"),
        ({"cpp": DECLARED + MODULE}, 17, "beside functions"),
        ({"call": "verbose=True"}, 16, "Pass functions="),
        ({"kernel": "y[i] = CUDART_INF_F;"}, 7, "#include <math_constants.h>"),
        ({"cpp": f"{DECLARED} float top = FLT_MAX;"}, 17, "#include <cfloat>"),
        ({"host": "at::cuda::getCurrentCUDAStream();"}, 11, "#include <c10/cuda/CUDAStream.h>"),
        ({"kernel": "y[idx] = sigmoid(x[N]);"}, 7, '"idx" is undefined'),
        ({"kernel": "y[i] = (x[i];"}, 7, 'expected a ")"'),
        ({"host": "int n = x.numel()"}, 11, "semicolon"),
        ({"host": 'AT_DISPATCH_ALL_TYPES(x.type(), "f", [] {});'}, 11, "x.scalar_type()"),
        ({"host": "torch::zeroes({1});"}, 11, '"zeroes"'),
        ({"host": "kernel<<<1, 1>>>(x, y, 1);"}, 11, "data_ptr<float>()"),
        ({"host": "kernel<<<1, 1>>>(x.data_ptr<float>());"}, 11, "too few arguments"),
        ({"host": "x.data_ptr<half>();"}, 11, "data_ptr<at::Half>"),
        ({"kernel": "__shared__ float s[20000]; s[n] = 1; y[i] = s[i];"}, 5, "48 KB"),
        ({"call": 'functions="run", extra_cuda_cflags=["-arch=sm_20"]'}, 18, "-arch"),
        ({"top": "#include <nowhere.h>"}, 4, "nowhere.h"),
        ({"top": MODULE, "cpp": "", "call": "verbose=True"}, 4, "#include <torch/extension.h>"),
        ({"cpp": f"{DECLARED} void run(int);"}, 18, "one plain function"),
        ({"kernel": 'asm("bogus %0;" : "=f"(y[i]));'}, 7, "bogus"),
        (
            {"cpp": "int x = (1;", "call": 'functions=[], extra_cflags=["-fdiagnostics-color"]'},
            17,
            "expected",
        ),
    ],
)
def test_errors_come_with_their_line_and_hint(never_stock, solution, changes, line, words):
    source = solution(**changes)
    report = compile_solution(source, "sm_90", run=False)
    first = report.diagnostics[0]
    assert (report.status, first.line) == ("compile_error", line)
    assert source.lines[line - 1].strip().startswith(first.text.removesuffix("…"))
    assert words in str(first)
    assert len(report.summary()) <= 1000
    assert "tmp" not in report.summary()


@pytest.mark.parametrize(
    "code",
    [
        "void f(at::Tensor x) { torch::nn::functional::relu(x); }",
        "void f(at::Tensor x) { x.index({torch::indexing::Slice()}); }",
        "void f(at::Tensor x) { x.storage(); }",
        "void f(at::Tensor x) { x.normal_(); }",
        "void f(at::Tensor x) { x.options().dtype(); }",
        "void f(at::Tensor x) { x.suggest_memory_format(true); }",
        "void f(at::Tensor x) { x.to(x.device(), x.dtype()); }",
        "void f(at::Tensor x) { x & x; }",
        "void f(at::Tensor x) { if (is_complex(x)) return; }",
        "void f(at::Tensor x) { TORCH_CHECK_EQ(x.dim(), 2); }",
        "void f(at::Tensor x) { TORCH_CHECK(false, x.options()); }",
        "void f(at::Tensor x) { x.data_ptr<c10::complex<float>>(); }",
        "void f() { torch::NoGradGuard guard; }",
        "void f() { std::map<int, int> map; }",
        "void f() { getpid(); }",
        "namespace at { int get_num_threads(); } int f() { return at::get_num_threads(); }",
        "void f(py::object x) {}",
        "void f(const char* x) {}",
        "using namespace at; void f() { Generator generator; }",
        "template <class T> void g(T x) { x.unsafeGetTensorImpl(); } void f() { g(at::Tensor()); }",
    ],
)
def test_a_limit_of_the_shim_headers_is_never_the_users_error(cxx, tmp_path, code):
    extension = Extension("valid", code, functions=["f"])
    commands = Commands.find(extension, None)
    errors, _ = build._compile(extension, commands, tmp_path, True, None)
    assert errors
    assert (
        fallback.own_faults(
            errors, extension, lambda f: declared_symbols(extension, f, commands, None)
        )
        == []
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("#include <ATen/cuda/Atomic.cuh>", "Atomic.cuh"),
        ("#include <Python.h>", "Python.h"),
        ("#if TORCH_VERSION_MAJOR > 1\n#endif", "TORCH_VERSION_MAJOR"),
        ("// #include <Python.h>\n#include <vector>", None),
    ],
)
def test_what_goes_straight_to_the_stock_route(code, reason):
    obstacles = headers.obstacles(Extension("name", code), discovery.find_torch())
    assert [reason in obstacle for obstacle in obstacles] == [True] * bool(reason)


@pytest.mark.parametrize("file", [CPP, CUDA])
def test_a_header_is_called_missing_only_if_pytorch_does_not_bring_it(nvcc, file):
    extension = Extension("name", "", " ")
    real = declared_symbols(extension, file, Commands.find(extension, "sm_90"), None)
    assert {"printf", "uint8_t", "TORCH_CHECK"} <= real.unqualified
    assert "Tensor" in real.anywhere - real.unqualified
    for name in ("CUDART_INF_F", "FLT_MAX", "__half", "half", "__nv_bfloat16", "PYBIND11_MODULE"):
        assert bool(hints.header_for(name, extension, file)) == (name not in real.unqualified), name
    assert not {"getCurrentCUDAStream", "C10_CUDA_CHECK", "CUDAGuard"} & real.anywhere


@pytest.mark.parametrize(
    "written",
    [
        'a = """\nint f() {\n  bad;\n}\n"""\ns = """\nint g() {\n  bad;  // here\n}\n"""',
        's = """\nint f() {\n  bad;\n}\nint g() {\n  x;\n  bad;  // here\n}\n"""',
        's = """\n#define M(x) \\\n  x\nprintf("\\\\n");\nbad;  // here\n"""',
        'N = 4\ns = f"""\nint f() {{\n  if (bad < {N}) {{  // here\n}}\n"""',
        's = ("int a;\\n"\n     "bad;  // here\\n"\n     "int b;\\n")',
        'h = """\nint a;\n"""\ns = [h, """bad;  // here\n"""]',
        's = textwrap.dedent("""\n    int a;\n    bad;  // here\n""")',
    ],
)
def test_lines_are_found_however_the_string_was_made(written):
    line = next(i for i, row in enumerate(written.split("\n"), 1) if "// here" in row)
    source = Source(written.replace("  // here", "") + "\nload_inline('name', '', s)")
    [call] = find_calls(source)
    rows = call.extension.units[CUDA].text.split("\n")
    at = max(i for i, row in enumerate(rows, 1) if "bad" in row)
    source_map = SourceMap(source, call.extension, call.line)
    assert source_map.place(Finding("wrong", None, CUDA, at)).line == line


def test_the_solutions_own_words_are_not_taken_for_the_machines_fault():
    [fault] = log_parser.errors(
        "main.cpp:3:9: error: static assertion failed: out of memory for tiles"
    )
    assert fault.line == 3
    for row in (
        "cc1plus: out of memory allocating 65536 bytes",
        "host_config.h:143:2: error: #error -- unsupported GNU version!",
    ):
        with pytest.raises(ToolchainError):
            log_parser.errors(row)
