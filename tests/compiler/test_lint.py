import pytest

from warpsmith.common.source import Source
from warpsmith.compiler.lint import constructor_misfit, lint
from warpsmith.compiler.parse.load_inline_calls import find_calls

MODULE = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }'
DECLARED = "torch::Tensor run(torch::Tensor x);"


@pytest.mark.parametrize(
    ("changes", "line", "hint"),
    [
        ({"cpp": f"// {DECLARED}"}, 18, f"Add to cpp_sources: {DECLARED}"),
        ({"cpp": "torch::Tensor run(torch::Tensor x, int n);"}, 17, f"as: {DECLARED}"),
        ({"cpp": "torch::Tensor run(const torch::Tensor& x);"}, 17, f"as: {DECLARED}"),
        ({"call": 'functions=["kernel"]'}, 18, "can't call a kernel"),
        ({"call": 'functions=["go"]'}, 18, "define: run"),
        ({"cpp": "void go();", "call": 'functions=["go"]'}, 17, "Define it"),
        ({"kernel": "y[i] = CUDART_INF_F;"}, 7, "<math_constants.h>"),
        ({"cpp": f"{DECLARED} float top = FLT_MAX;"}, 17, "<cfloat>"),
        ({"cpp": f"{DECLARED} void f(half* x);"}, 17, "<cuda_fp16.h>"),
        ({"cpp": f"{DECLARED} __nv_bfloat16 x;"}, 17, "<cuda_bf16.h>"),
        ({"host": "auto s = at::cuda::getCurrentCUDAStream();"}, 11, "CUDAStream.h>"),
        ({"cpp": DECLARED + MODULE}, 17, "Remove this block"),
        ({"cpp": DECLARED + "PYBIND11_MODULE(other, m) {}", "call": "verbose=1"}, 17, "TORCH_EXT"),
        ({"call": "verbose=True"}, 16, "Pass functions="),
        ({"top": MODULE, "cpp": "", "call": "verbose=True"}, 4, "<torch/extension.h>"),
        ({"top": MODULE}, 4, "Remove this block"),
        (
            {"top": "static void go() {}", "cpp": "void go();", "call": 'functions="go"'},
            17,
            "not static",
        ),
        (
            {"top": "#define LOWEST -CUDART_INF_F", "kernel": "y[i] = LOWEST;"},
            4,
            "<math_constants.h>",
        ),
    ],
)
def test_errors(solution, changes, line, hint):
    report = lint(solution(**changes))
    [error] = report.diagnostics
    assert (report.status, error.line) == ("compile_error", line)
    assert hint in error.hint


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cpp": "at::Tensor run(const at::Tensor);"},
        {"cpp": "using T = at::Tensor; T run(T input);"},
        {"cpp": DECLARED + MODULE, "call": "verbose=True"},
        {"cpp": f"{DECLARED} /* {MODULE} */ int half = 2, b = half * b;"},
        {"kernel": '// CUDART_INF_F\nprintf("CUDART_INF_F");'.replace("\n", "\n" + " " * 12)},
        {"top": "#include <math_constants.h>", "kernel": "y[i] = CUDART_INF_F;"},
        {"top": "#define CUDART_INF_F 1e38f", "kernel": "y[i] = CUDART_INF_F;"},
        {"kernel": "y[i] = __half2float(__float2half(x[i]));"},
        {"top": "#include <ATen/cuda/CUDAContext.h>", "host": "at::cuda::getCurrentCUDAStream();"},
        {"cpp": f"{DECLARED}\n#if 0\n{MODULE}\n#endif"},
        {"cpp": f"{DECLARED}\n#ifdef STANDALONE\nfloat top = FLT_MAX;\n#endif"},
        {"top": "#define UNUSED -CUDART_INF_F"},
        {"top": "void go(signed long n) {}", "cpp": "void go(long);", "call": 'functions="go"'},
        {"cpp": f"{DECLARED} long f(long n) {{ long half = n / 2; return (half * n); }}"},
        {"top": f"#include <torch/extension.h>\n{' ' * 12}{MODULE}", "call": "verbose=True"},
    ],
)
def test_no_false_errors(solution, changes):
    assert lint(solution(**changes)).diagnostics == ()


def clean(source):
    """Puts the launch on the current stream."""
    text = source.text.replace(">>>", ", 0, at::cuda::getCurrentCUDAStream()>>>")
    return Source(text.replace('r"""', 'r"""#include <c10/cuda/CUDAStream.h>'))


def body(*rows):
    return ("\n" + " " * 20).join(rows)


RUN = "return extension.run(x)"


@pytest.mark.parametrize(
    ("changes", "line", "words"),
    [
        ({"top": "__global__ void __launch_bounds__(32) idle() {}"}, 4, "idle is never launched"),
        ({"forward": "return x  # extension.run(x)"}, 5, "kernel is never launched"),
        ({"host": "cudaDeviceSynchronize();"}, 11, "synchronises"),
        ({"forward": body("torch.cuda.synchronize()", RUN)}, 22, "synchronises"),
        ({"forward": body(f"try: {RUN}", "except Exception: return x.relu()")}, 23, "falls back"),
        ({"forward": body("if not x.is_cuda: return x.relu()", RUN)}, 22, "falls back"),
        ({"forward": body(f"if extension: {RUN}", "return x * 2")}, 22, "falls back"),
        ({"kernel": "y[i] = FLT_MAX;"}, 7, "without its header"),
        ({"cpp": "void run(torch::Tensor x);"}, 17, "another result type"),
        ({"host": "at::cuda::getCurrentCUDAStream().synchronize();"}, 11, "synchronises"),
        ({"host": "auto copy = x.cpu();"}, 11, "synchronises"),
        ({"top": "#define WAIT() cudaDeviceSynchronize()", "host": "WAIT();"}, 4, "synchronises"),
        (
            {
                "cpp": f"{DECLARED}\nvoid go() {{ run({{}}); torch::cuda::synchronize(); }}",
                "call": 'functions="go"',
                "forward": "extension.go()",
            },
            17,
            "synchronises",
        ),
        ({"forward": body("synchronize()", RUN)}, 22, "synchronises"),
        ({"forward": f"{RUN} if x.is_cuda else x.relu()"}, 22, "falls back"),
        ({"forward": body("if not x.is_cuda: return relu(x)", RUN)}, 22, "falls back"),
        ({"forward": body(f"with suppress(Exception): {RUN}", "return x + 1")}, 22, "falls back"),
        ({"forward": body(f"def helper(): {RUN}", "return x")}, 5, "never launched"),
        ({"forward": body("self.launch = extension.run", "return x")}, 5, "never launched"),
        ({"host": "cudaLaunchKernel((void*)kernel, 1, 1, {}, 0, 0);"}, 11, "current stream"),
    ],
)
def test_warnings(solution, changes, line, words):
    report = lint(clean(solution(**changes)))
    [warning] = report.warnings
    assert (report.status, warning.line) == ("pass", line)
    assert words in warning.message


@pytest.mark.parametrize(
    "changes",
    [
        {"host": "// cudaDeviceSynchronize();"},
        {"forward": body("'try: except: torch.cuda.synchronize()'", RUN)},
        {"forward": body("if not x.is_cuda: raise ValueError(x.size())", RUN)},
        {"forward": body("if x.numel() == 0: return torch.empty_like(x)", RUN)},
        {"forward": body(f"try: {RUN}", "except RuntimeError as e: raise ValueError from e")},
        {"forward": body(f"def helper(): {RUN}", "return helper()")},
        {"forward": body("self.launch = extension.run", "return self.launch(x)")},
        {"forward": f"{RUN} if len(x) else x"},
        {"top": "#define WAIT() cudaDeviceSynchronize()"},
    ],
)
def test_no_false_warnings(solution, changes):
    assert lint(clean(solution(**changes))).warnings == ()


def test_code_that_may_be_switched_off_is_passed_over(solution):
    host = body("#ifdef DEBUG", "cudaDeviceSynchronize();", "#endif")
    assert lint(clean(solution(host=host))).warnings == ()


@pytest.mark.parametrize("call", ["functions=[['run']]", "functions='run', build_directory=3"])
def test_arguments_of_the_wrong_type(solution, call):
    [error] = lint(solution(call=call)).diagnostics
    assert (error.line, error.message[:8]) == (16, "Expected")


@pytest.mark.parametrize("line", ["return 1", "def f(x, x): pass"])
def test_syntax_errors_that_only_pythons_compiler_finds(line):
    [error] = lint(Source(f"class ModelNew: pass\n{line}")).diagnostics
    assert (error.line, error.message[:11]) == (2, "SyntaxError")


def test_a_launch_on_the_default_stream(solution):
    [warning] = lint(solution()).warnings
    assert warning.line == 12
    assert "current stream" in warning.message


PROBLEM = Source(
    "class Model:\n  def __init__(self, a, b=2): pass\ndef get_init_inputs():\n  return [1, 2]"
)


@pytest.mark.parametrize(
    ("base", "member", "fits"),
    [
        ("nn.Module", "def __init__(self, x, y): pass", True),
        ("nn.Module", "def __init__(self, x, y, z=1): pass", True),
        ("nn.Module", "def __init__(self, *args): pass", True),
        ("Model", "pass", True),
        ("nn.Module", "pass", False),
        ("nn.Module", "def __init__(self, x): pass", False),
        ("nn.Module", "def __init__(self, x, y, z): pass", False),
        ("nn.Module", "def __init__(self, x, y, *, z): pass", False),
    ],
)
def test_the_constructor(base, member, fits):
    misfit = constructor_misfit(Source(f"class ModelNew({base}):\n  {member}"), PROBLEM)
    assert misfit is None if fits else "def __init__(self, a, b=2)" in misfit.hint


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("N = 4 * 8\ns = f'a{N // 2}{{'", "a16{"),
        ("s = 'a%d' % 3\ns += '{}'.format('b').replace('b', 'c')", "a3c"),
        ("s = textwrap.dedent('  a')\nif __name__ == '__main__': s = 'b'", "a"),
        ("s = 'a'\nif fast: s = 'b'", None),
        ("s = ['a']\ns.append('b')", None),
        ("s = 'a'\ndef change():\n  global s", None),
        ("s = open('kernel.cu').read()", None),
        ("s = 'a' * 10000000000", None),
        ("s = '%9999999999d' % 1", None),
    ],
)
def test_arguments_are_read_only_when_certain(setup, value):
    [call] = find_calls(Source(f"{setup}\nload_inline('name', s)"))
    assert (call.extension and call.extension.cpp_sources) == value


def test_which_calls_are_sure_to_run():
    call = "load_inline('name', '')"
    text = (
        f"{call}\ntry: {call}\nexcept: pass\ndef lazy(): {call}\n"
        f"class ModelNew:\n  def __init__(self): self.m = {call}\nif __name__ == '__main__': {call}"
    )
    found = {call.line: call.certain for call in find_calls(Source(text))}
    assert found == {1: True, 2: False, 4: False, 6: True}
