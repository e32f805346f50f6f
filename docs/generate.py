"""Writes the files that follow from the code: completion scripts and reference pages. `make generate`."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import adapterctl
from adapterctl.cli.completions import script
from adapterctl.cli.tree import command_tree
from adapterctl.errors import Code
from adapterctl.operations.report import Report

ROOT = Path(__file__).parents[1]
SHARED_FLAGS = ("--json", "--report", "--quiet", "--no-distributed", "--help")
JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "None": "null"}


def generated():
    completions = {"bash": "adapterctl.bash", "zsh": "_adapterctl", "fish": "adapterctl.fish"}
    files = {f"completions/{name}": script(shell) for shell, name in completions.items()}
    return files | {f"docs/{page.__name__}.md": "\n".join(page()) + "\n" for page in (reference, codes)}


def codes():
    yield "# Error and finding codes\n"
    yield "Made from the code by `make generate`. A command that fails gives one of these in `error.code`."
    yield "`check` and `inspect` give them in their findings, each with the severity shown here."
    for heading, name in re.findall(r"^    (?:# (.*)|([A-Z_]+) = )", inspect.getsource(Code), re.M):
        if heading:
            yield f"\n## {heading}\n\n| Code | Severity | Meaning |\n|---|---|---|"
        else:
            yield row(f"`{Code[name]}`", Code[name].severity, Code[name].meaning)


def reference():
    commands = command_tree()
    yield "# Command and JSON reference\n"
    yield "Made from the code by `make generate`."
    yield "[Conventions](conventions.md) covers exit codes, errors and paths.\n"
    yield "Every command takes these flags:\n"
    yield from flag_table(flag for flag in commands[0].flags if flag.names[-1] in SHARED_FLAGS)
    yield "Every JSON object starts with `schema` (1), `command` and `ok`, and a report has these fields:\n"
    yield from field_table(Report, [], inherited=True)
    for command in commands:
        name = command.name.replace("-", "_")
        module = importlib.import_module(f"adapterctl.cli.commands.{name}")
        usage = " ".join(argument.metavar for argument in command.arguments)
        yield f"## {command.name}\n\n`adapterctl {command.name} {usage}`\n\n{command.help}\n"
        yield from flag_table(
            [*command.arguments, *(f for f in command.flags if f.names[-1] not in SHARED_FLAGS)]
        )
        yield (
            "```console\n"
            + "".join(f"adapterctl {command.name} {line}\n" for line in module.EXAMPLES)
            + "```\n"
        )
        if name in adapterctl.__all__:
            report = inspect.signature(getattr(adapterctl, name), eval_str=True).return_annotation
        else:
            report = module.CompletionsReport
        pending = [report]
        for kind in pending:
            yield "JSON fields:\n" if kind is report else f"*{kind.__name__}*:\n"
            yield from field_table(kind, pending)


def flag_table(parameters):
    yield "| Flag | Meaning |\n|---|---|"
    for parameter in parameters:
        spelled = " ".join(filter(None, [", ".join(parameter.names), parameter.metavar]))
        yield row(f"`{spelled}`", parameter.help)
    yield ""


def field_table(kind, pending, inherited=False):
    """Adds the dataclasses that its fields hold to `pending`."""
    yield "| Field | Type | Meaning |\n|---|---|---|"
    for owner in reversed(kind.__mro__[:-1]):
        if owner is Report and not inherited:
            continue
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
                meaning = " ".join(following.value.value.split()) if is_text else ""
                yield row(f"`{node.target.id}`", json_type(node.annotation, owner, pending), meaning)
    yield ""


def json_type(node, owner, pending):
    if isinstance(node, ast.BinOp):
        return " or ".join(json_type(side, owner, pending) for side in (node.left, node.right))
    if isinstance(node, ast.Subscript):
        inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if node.value.id == "Literal":
            return "string"
        if node.value.id == "dict":
            return f"map of {json_type(inner[1], owner, pending)}"
        return f"list of {json_type(inner[0], owner, pending)}"
    name = ast.unparse(node)
    kind = resolved(name, owner)
    if not dataclasses.is_dataclass(kind):
        return JSON_TYPES.get(name, "string")
    pending += [kind] * (kind not in pending)
    return f"*{name}*"


def resolved(name, owner):
    """The name may be imported for type checkers only."""
    module = sys.modules[owner.__module__]
    if found := re.search(rf"^ +from (adapterctl\S+) import {name}$", inspect.getsource(module), re.M):
        module = importlib.import_module(found[1])
    return getattr(module, name, None)


def row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).parent.mkdir(exist_ok=True)
        (ROOT / path).write_text(text, encoding="utf-8")
