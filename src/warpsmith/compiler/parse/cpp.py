"""Just enough reading of C++ to find its includes, names and functions. No preprocessor."""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)|\bR"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"
    |(?<!\w)'(?:\\.[^'\n]*|[^'\\\n])'""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.MULTILINE)
_ATTRIBUTE = re.compile(r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__)\s*\(")
_HEAD = re.compile(r"(?P<before>[^()=]*[\s*&])(?P<name>[A-Za-z_]\w*)\s*\(", re.DOTALL)
_TEMPLATE = re.compile(r"\s*template\s*<(?:[^<>]|<[^<>]*>)*>")
_SPECIFIER = re.compile(r'\b(?:static|inline|extern|constexpr|__\w+__)\b|"\s*"')
_PLAIN_TYPES = {
    *("void", "bool", "char", "short", "int", "long", "unsigned", "signed", "float", "double"),
    *("const", "Tensor", "Scalar", "IntArrayRef", "vector", "tuple", "optional", "string"),
}
_ALIASES = {"int64_t": "long", "int32_t": "int", "size_t": "unsigned long", "uint32_t": "unsigned"}


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0])


@dataclass(frozen=True)
class Function:
    """A declaration or a definition at namespace scope."""

    name: str
    line: int
    head: str
    """All before the body, on one line."""
    result: str
    parameters: tuple[str, ...]
    body: range | None
    """The lines of a definition."""
    namespace: str = ""
    """Such as `::ops::detail`. Empty for the global one."""

    @property
    def is_kernel(self) -> bool:
        return "__global__" in self.head

    @property
    def on_device(self) -> bool:
        return self.is_kernel or "__device__" in self.head

    @property
    def signature(self) -> tuple[str | None, ...]:
        """The parameters' types in one spelling, with None where that would take a compiler."""
        return tuple(plain_type(parameter, named=True) for parameter in self.parameters)


@dataclass(frozen=True)
class Code:
    text: str

    @cached_property
    def bare(self) -> str:
        """The text with comments and the insides of literals blanked, all else in its place."""

        def blank(match: re.Match[str]) -> str:
            return f'"{_blank(match)[2:]}"' if match[0][0] == '"' else _blank(match)

        return _COMMENT_OR_STRING.sub(blank, self.text)

    @cached_property
    def words(self) -> Counter[str]:
        return Counter(re.findall(r"\b[A-Za-z_]\w*", self.bare))

    @cached_property
    def includes(self) -> list[str]:
        found = _INCLUDE.finditer(self.text)
        return [match[1] for match in found if "#" in self.bare[match.start() : match.end()]]

    @cached_property
    def macros(self) -> frozenset[str]:
        return frozenset(re.findall(r"#[ \t]*define[ \t]+(\w+)", self.bare))

    @cached_property
    def conditional(self) -> frozenset[int]:
        """The lines between an #if and its #endif, which the compiler may never see."""
        lines, depth = set(), 0
        for line, row in enumerate(self.bare.split("\n"), 1):
            if directive := re.match(r"\s*#\s*(if|endif)", row):
                depth += 1 if directive[1] == "if" else -1
            if depth > 0:
                lines.add(line)
        return frozenset(lines)

    @cached_property
    def functions(self) -> list[Function]:
        return list(self._functions())

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self.text)]

    def line_at(self, offset: int) -> int:
        return bisect.bisect_left(self._line_ends, offset) + 1

    def line(self, number: int) -> str:
        return "".join(self.text.split("\n")[number - 1 : number])

    def function_at(self, line: int) -> Function | None:
        return next((f for f in self.functions if f.body and line in f.body), None)

    def macro_at(self, line: int) -> str | None:
        """The macro whose definition holds the line."""
        for directive in _DIRECTIVE.finditer(self.bare):
            name = re.match(r"\s*#\s*define\s+(\w+)", directive[0])
            if name and self.line_at(directive.start()) <= line <= self.line_at(directive.end()):
                return name[1]
        return None

    def _functions(self) -> Iterator[Function]:
        text = _DIRECTIVE.sub(_blank, self.bare)
        start, marks = 0, re.compile(r"[;{}(]")
        position, line, counted = 0, 1, 0
        scopes: list[str] = []
        while mark := marks.search(text, position):
            position = mark.end()
            if mark[0] == "(":
                position = closing(text, mark.start()) + 1
                continue
            head = text[start : mark.start()]
            scope = re.search(r'(\bnamespace\b[\w\s:]*|\bextern\s*"\s*"\s*)$', head)
            if mark[0] == "{" and not scope:
                position = closing(text, mark.start()) + 1
            elif mark[0] == "{" and scope:
                named = re.fullmatch(r"namespace\s+(\w[\w\s:]*)", scope[0])
                scopes.append("::" + "".join(named[1].split()) if named else "")
            elif mark[0] == "}":
                del scopes[-1:]
            line, counted = line + text.count("\n", counted, start), start
            last = line + text.count("\n", start, position) if mark[0] == "{" else None
            if not scope and (function := _function(head, line, last)):
                yield replace(function, namespace="".join(scopes))
            start = position


def closing(text: str, opening: int) -> int:
    """The offset of the bracket that closes the one at `opening`, or else of the end."""
    depth, pair = 0, {"(": r"[()]", "{": r"[{}]"}[text[opening]]
    for bracket in re.compile(pair).finditer(text, opening):
        depth += 1 if bracket[0] == text[opening] else -1
        if depth == 0:
            return bracket.start()
    return len(text)


def split(text: str, brackets: str = "(){}[]<>") -> list[str]:
    """Splits at the commas that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for offset, character in enumerate(text):
        if character in brackets:
            depth += -1 if brackets.index(character) % 2 else 1
        elif character == "," and depth == 0:
            parts.append(text[start:offset])
            start = offset + 1
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


def plain_type(text: str, named: bool = False) -> str | None:
    """One spelling for each of the common types, as the linker would tell them apart."""
    text = re.sub(r"\b\w+::|::|__restrict(__)?", "", text.partition("=")[0])
    text = re.sub(r"\w+", lambda word: _ALIASES.get(word[0], word[0]), text)
    text = re.sub(r"\b(long|short|unsigned)\s+int\b", r"\1", text)
    text = re.sub(r"\bsigned\s+(?=long|short|int\b)", "", text)
    tokens = re.findall(r"\w+|\S", text)
    if named and len(set(tokens) - {"const"}) > 1 and tokens[-1].isidentifier():
        tokens = tokens if tokens[-1] in _PLAIN_TYPES - {"vector", "string"} else tokens[:-1]
    if not set(tokens) <= _PLAIN_TYPES | set("<>,&*"):
        return None
    indirect = max((i for i, token in enumerate(tokens) if token in "&*"), default=0)
    constant = ["const"] if "const" in tokens[:indirect] else []
    return " ".join(constant + [token for token in tokens if token != "const"])


def _function(head: str, first_line: int, last_line: int | None) -> Function | None:
    text = head
    while attribute := _ATTRIBUTE.search(text):
        end = closing(text, attribute.end() - 1) + 1
        text = (
            text[: attribute.start()] + "\n" * text.count("\n", attribute.start(), end) + text[end:]
        )
    template = _TEMPLATE.match(text)
    match = _HEAD.match(text, template.end() if template else 0)
    if not match or not match["before"].strip() or re.search(r"\btypedef\b", match["before"]):
        return None
    parameters = split(text[match.end() : closing(text, match.end() - 1)])
    line = first_line + text.count("\n", 0, match.start("name"))
    return Function(
        name=match["name"],
        line=line,
        head=" ".join(head.split()).replace('" "', '"C"').replace("( ", "(").replace(" )", ")"),
        result=" ".join(_SPECIFIER.sub("", match["before"]).split()),
        parameters=() if parameters == ["void"] else tuple(parameters),
        body=range(line, last_line + 1) if last_line else None,
    )
