"""The code of a bundle's own functions as JSON values: their syntax trees, or without source their bytecode.

``inspect.getsource`` will not do: a config's lambda has no file, and a file may have been edited since it was imported.
"""

import ast
import dis
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from monai_unc.per_thread import ignoring_warnings

#: Parts of the syntax tree that do not change what the code computes.
_IGNORED = {"ctx", "kind", "type_comment", "annotation", "returns", "type_params"}

Definition = ast.FunctionDef | ast.Lambda


class Sources:
    """Finds functions in their files or in a config's expressions.

    A text counts only if it compiles to the very code that runs, so a file that was edited meanwhile does not.
    """

    def __init__(self, expressions: Iterable[str]) -> None:
        self._expressions = [text.strip() for text in expressions if "lambda" in text]
        self._definitions: dict[tuple[str, CodeType], Definition | None] = {}
        self._files: dict[str, list[tuple[ast.AST, list[CodeType]]]] = {}

    def definition(self, code: CodeType) -> Definition | None:
        """Return a function's syntax tree, or None if it has no source, as when it was typed at a prompt."""
        if (key := (code.co_filename, code)) not in self._definitions:
            self._definitions[key] = self._find(code)
        return self._definitions[key]

    def _find(self, code: CodeType) -> Definition | None:
        if code.co_filename not in self._files:
            self._files[code.co_filename] = list(self._compiled(code.co_filename))
        for tree, codes in self._files[code.co_filename]:
            if code in codes:
                defining = [node for node in ast.walk(tree) if isinstance(node, Definition) and _defines(node, code)]
                return defining[-1] if defining else None  # of lambdas within each other, the innermost
        return None

    def _compiled(self, filename: str) -> Iterator[tuple[ast.AST, list[CodeType]]]:
        """Yield the syntax tree and all code objects of a file, or of each expression for ``<string>``."""
        linecache.checkcache(filename)
        texts = self._expressions if filename == "<string>" else ["".join(linecache.getlines(filename))]
        for text in texts:
            with suppress(SyntaxError, ValueError), ignoring_warnings():
                compiled = ast.parse(text), list(nested_code(compile(text, filename, "exec", dont_inherit=True)))
                yield compiled


def _defines(node: Definition, code: CodeType) -> bool:
    """Whether the code object was compiled from this function or lambda, to judge by name and position."""
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    body = {(part.lineno, part.end_lineno, part.col_offset, part.end_col_offset) for part in _expressions(node.body)}
    return (
        code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and not body.isdisjoint(code.co_positions())
    )


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    return (part for part in ast.walk(node) if isinstance(part, ast.expr))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code object and those of all functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def syntax(node: Any) -> Any:
    """Turn a syntax tree into JSON values, without docstrings and annotations.

    ``ast.dump`` will not do, because it changes with Python's version.
    """
    if isinstance(node, list):
        return [syntax(part) for part in node if not _is_docstring(part)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
        return ["JoinedStr", [part for part in syntax(node.values) if part != "''"]]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: syntax(value) for name, value in ast.iter_fields(node) if name not in _IGNORED}
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def instructions(code: CodeType) -> list[Any]:
    """Describe a function without source by its bytecode, which shows every change, but also Python's version."""
    return [
        [step.opname, "" if isinstance(step.argval, CodeType) else _operand(step.argval)]
        for part in nested_code(code)
        for step in dis.get_instructions(part)
    ]


def _operand(value: Any) -> str:
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def global_names(code: CodeType) -> list[str]:
    """Return the global names that the code reads, also in the functions within it."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def imports(definition: Definition) -> Iterator[tuple[str, list[str]]]:
    """Yield each module that the function imports as it runs, with the names that it takes from it."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or ""), [alias.name for alias in node.names]


def written_names(definition: Definition) -> set[str]:
    """Return the variables and ``.attributes`` that the function assigns, or whose content it changes."""
    written = []
    for node in ast.walk(definition):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written.append(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "update", "setdefault"):
            written.append(node.value)
    attributes = {f".{node.attr}" for node in written if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in written if isinstance(node, ast.Name)}
