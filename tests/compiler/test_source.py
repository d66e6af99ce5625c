import pytest

from warpsmith.common.diagnostics import CompileError, Diagnostic, render
from warpsmith.common.source import Source, read_source

CODE = "import torch\n\nclass ModelNew:\n    name = 'é'\n"


@pytest.mark.parametrize(
    "data",
    [
        CODE.encode(),
        CODE.encode("utf-8-sig"),
        CODE.encode("utf-16"),
        CODE.encode("cp1252"),
        CODE.replace("\n", "\r\n").encode(),
    ],
)
def test_encodings_and_line_ends(tmp_path, data):
    (path := tmp_path / "a fïle.py").write_bytes(data)
    assert read_source(path).text == CODE


@pytest.mark.parametrize(
    "reply",
    [
        f"Here it is:\n```python\n{CODE}```\nIt's fast.",
        f"Cut off:\n```\n{CODE}",
        f"A draft:\n```python\nclass ModelNew: pass\n```\nBetter:\n~~~py\n{CODE}~~~",
        f"```cpp\nint f();\n```\n```python\n{CODE}```\nUse:\n```python\nModelNew()\n```",
        f"Here it is: ```python\n{CODE}```",
        f"```python\n{CODE.rstrip()}```\nDone.",
        "1. Code:\n   ```python\n" + "".join(f"   {row}\n" for row in CODE.split("\n")) + "   ```",
    ],
)
def test_a_reply_keeps_its_line_numbers(reply):
    source = Source.from_text(reply)
    assert source.text.strip() == CODE.strip()
    assert reply.split("\n")[source.parse().body[0].lineno - 1].strip() == "import torch"


def test_earlier_blocks_are_kept_if_needed():
    blocks = ["N = 1", "print('unused')", "M = N", "class ModelNew:\n    size = M"]
    text = Source.from_text("".join(f"Then:\n```python\n{b}\n```\n" for b in blocks)).text
    assert [row for row in text.split("\n") if row][:3] == ["N = 1", "M = N", "class ModelNew:"]


MODEL = "class ModelNew:\n    def forward(self, x):\n        return norm(x) / size"


@pytest.mark.parametrize(
    ("blocks", "dropped"),
    [
        ([MODEL, "def norm(x): return x"], None),
        (["def norm(x): return x", f"def bench(norm): pass\n{MODEL}"], None),
        (["def norm(x): return x", MODEL, "def norm(x): return -x"], 2),
        ([MODEL, "size = 4"], 1),
        ([MODEL, "def norm(x): return x\nprint(ModelNew())"], 1),
    ],
)
def test_helpers_are_kept_and_examples_are_not(blocks, dropped):
    text = Source.from_text("".join(f"Then:\n```python\n{b}\n```\n" for b in blocks)).text
    assert [block in text for block in blocks] == [i != dropped for i in range(len(blocks))]


def test_a_fence_in_a_docstring_is_not_the_code():
    text = f'"""\n```python\nimport this\n```\n"""\n{CODE}'
    assert Source.from_text(text).text == text
    with pytest.raises(CompileError, match="line 10: SyntaxError"):
        Source.from_text(text + "x = = 1").parse()


def test_a_huge_file_is_refused():
    with pytest.raises(CompileError, match="2 MB"):
        read_source("/dev/zero")


def test_rendering_is_short_and_harmless():
    text = render([Diagnostic(i, "x" * 200, text="\x1b[2J") for i in range(1, 30)])
    assert len(text) <= 1000
    assert "\x1b" not in text
    assert text.endswith("and 25 more")
