"""Writes docs/guide/api.md from the package's signatures and docstrings: `python3 docs/write_api.py`.

It parses the source instead of importing it, so it needs neither a build nor torch.
"""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/guide/api.md"
WIDTH = 110

# Each public module, and what the page calls it.
MODULES = {
    "tilewright": "tw",
    "tilewright.torch": "tilewright.torch",
    "tilewright.flash_attn": "tilewright.flash_attn",
}
Definition = ast.FunctionDef | ast.ClassDef

INTRODUCTION = """\
<!-- Do not edit: `python3 docs/write_api.py` writes this page from the docstrings. -->
# API reference

This page has what `help()` shows for each public name. [The ops](ops.md), [arrays](arrays.md) and
[PyTorch](pytorch.md) explain the rules behind them. The examples assume `import tilewright as tw`, or for
PyTorch `import torch, tilewright.torch, tilewright.flash_attn` and `device = "cuda"`."""


def parse(module: str) -> ast.Module:
    path = ROOT / "pkg" / module.replace(".", "/")
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(source.read_text())


def definition_of(module: str, name: str) -> Definition:
    """Follows imports to where the name is defined."""
    for node in parse(module).body:
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and any((one.asname or one.name) == name for one in node.names):
            return definition_of(str(node.module), name)
    raise LookupError(f"{module} has no function or class named {name}")


def public_definitions(module: str) -> list[Definition]:
    """The functions of `__all__`, and then its classes."""
    (names,) = (
        ast.literal_eval(node.value)
        for node in parse(module).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    found = [definition_of(module, name) for name in names]
    return sorted(found, key=lambda node: isinstance(node, ast.ClassDef))


def signature(name: str, node: Definition) -> str | None:
    """None for a property, and for a class that users do not construct from fields."""
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if isinstance(node, ast.FunctionDef) and "property" not in decorators:
        parameters, result = (
            parameters_of(node.args),
            f" -> {ast.unparse(node.returns or ast.Constant(None))}",
        )
    elif "dataclass" in decorators:
        fields = [ast.unparse(field) for field in node.body if isinstance(field, ast.AnnAssign)]
        parameters, result = ["*", *fields] if "kw_only=True" in decorators else fields, ""
    else:
        return None
    text = f"{name}({', '.join(parameters)}){result}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])
    return textwrap.indent(text.replace("'", '"'), "    ")


def parameters_of(arguments: ast.arguments) -> list[str]:
    # A comma inside brackets belongs to an annotation.
    parameters = re.split(r", (?![^\[]*\])", ast.unparse(arguments))
    return [one.replace("=", " = ", 1) for one in parameters if one not in ("", "self", "cls")]


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for paragraph in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title == "Returns":
            yield f"**Returns:** {body}"
        elif title in ("Args", "Attributes", "Raises"):
            yield f"**{title}:**"
            yield re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE)
        else:
            yield paragraph


def entry(name: str, node: Definition, level: int) -> Iterator[str]:
    """A class's entry includes those of its members that are public and documented."""
    yield f"{'#' * level} `{name}`"
    if text := signature(name, node):
        yield text
    yield from markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and is_public(member.name) and ast.get_docstring(member):
                yield from entry(f"{node.name}.{member.name}", member, level + 1)


def is_public(name: str) -> bool:
    return name == "__call__" or not name.startswith("_")


def type_aliases() -> str:
    source = (ROOT / "pkg/tilewright/core/hints.py").read_text()
    lines = [line for line in source.splitlines() if line.startswith("#") or ": TypeAlias" in line]
    return textwrap.indent("\n".join(lines).replace(": TypeAlias", ""), "    ")


def paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    for module, prefix in MODULES.items():
        nodes = {f"{prefix}.{node.name}": node for node in public_definitions(module)}
        yield f"## `{module}`"
        yield ",\n".join(f"[`{node.name}`](#{name.replace('.', '').lower()})" for name, node in nodes.items())
        for name, node in nodes.items():
            yield from entry(name, node, level=3)
    yield "## Types in the signatures"
    yield type_aliases()
    yield from entry("PlannedCall", definition_of("tilewright.runtime.plan", "PlannedCall"), level=3)


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
