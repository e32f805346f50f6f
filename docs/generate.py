"""Writes the files that follow from the code: completion scripts and reference pages. `make generate`."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from pathlib import Path

import adapterctl
from adapterctl.cli.commands import COMMANDS
from adapterctl.cli.completions import completions, list_flags
from adapterctl.commands.command import Report, WriteReport
from adapterctl.errors import Code

ROOT = Path(__file__).parents[1]
SHARED_FLAGS = ("--json", "--report", "--quiet", "--no-distributed", "--help")
JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "None": "null"}


def generate_files():
    scripts = {"bash": "adapterctl.bash", "zsh": "_adapterctl", "fish": "adapterctl.fish"}
    files = {f"completions/{name}": completions(shell).script for shell, name in scripts.items()}
    pages = {"docs/reference.md": write_reference(), "docs/codes.md": write_codes()}
    return files | {path: "\n".join(lines) + "\n" for path, lines in pages.items()}


def write_codes():
    yield "# Error and finding codes\n"
    yield "Made from the code by `make generate`. A command that fails gives one of these in `error.code`."
    yield "`check` and `inspect` give them in their findings, each with the severity shown here."
    for heading, name in re.findall(r"^    (?:# (.*)|([A-Z_]+) = )", inspect.getsource(Code), re.M):
        if heading:
            yield f"\n## {heading}\n\n| Code | Severity | Meaning |\n|---|---|---|"
        else:
            yield format_row(f"`{Code[name]}`", Code[name].severity, Code[name].meaning)


def write_reference():
    yield "# Command and JSON reference\n"
    yield "Made from the code by `make generate`."
    yield "[Conventions](conventions.md) covers exit statuses, errors and paths.\n"
    yield "Every command takes these flags:\n"
    yield from tabulate_flags(flag for flag in list_flags(COMMANDS[0]) if flag.names[-1] in SHARED_FLAGS)
    yield "Every JSON object starts with `schema` (1), `command` and `ok`, and a report has these fields:\n"
    yield from tabulate_fields(Report, [])
    yield "The report of a command that writes also has these:\n"
    yield from tabulate_fields(WriteReport, [])
    for command in COMMANDS:
        arguments = [option for option in command.list_options() if option.positional]
        usage = " ".join(argument.metavar for argument in arguments)
        yield f"## {command.name}\n\n`adapterctl {command.name} {usage}`\n\n{command.help}\n"
        yield from tabulate_flags(
            [*arguments, *(f for f in list_flags(command) if f.names[-1] not in SHARED_FLAGS)]
        )
        yield (
            "```console\n"
            + "".join(f"adapterctl {command.name} {line}\n" for line in command.examples)
            + "```\n"
        )
        function = getattr(adapterctl, command.function_name, completions)
        report = inspect.signature(function, eval_str=True).return_annotation
        pending = [report]
        for kind in pending:
            yield "Its report adds these fields:\n" if kind is report else f"*{kind.__name__}* has these:\n"
            yield from tabulate_fields(kind, pending)


def tabulate_flags(parameters):
    yield "| Flag | Meaning |\n|---|---|"
    for parameter in parameters:
        spelled = " ".join(filter(None, [", ".join(parameter.names), parameter.metavar]))
        yield format_row(f"`{spelled}`", parameter.help)
    yield ""


def tabulate_fields(kind, pending):
    """Adds the dataclasses that its fields hold to `pending`."""
    yield "| Field | Type | Meaning |\n|---|---|---|"
    for owner in reversed(kind.__mro__[:-1]):
        if owner in (Report, WriteReport) and owner is not kind:
            continue
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
                meaning = " ".join(following.value.value.split()) if is_text else ""
                yield format_row(
                    f"`{node.target.id}`", name_json_type(node.annotation, owner, pending), meaning
                )
    yield ""


def name_json_type(node, owner, pending):
    if isinstance(node, ast.BinOp):
        return " or ".join(name_json_type(side, owner, pending) for side in (node.left, node.right))
    if isinstance(node, ast.Subscript):
        inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if node.value.id == "Literal":
            return "string"
        if node.value.id == "dict":
            return f"map of {name_json_type(inner[1], owner, pending)}"
        return f"list of {name_json_type(inner[0], owner, pending)}"
    name = ast.unparse(node)
    kind = getattr(sys.modules[owner.__module__], name, None)
    if not dataclasses.is_dataclass(kind):
        return JSON_TYPES.get(name, "string")
    if kind not in pending:
        pending.append(kind)
    return f"*{name}*"


def format_row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    for path, text in generate_files().items():
        (ROOT / path).parent.mkdir(exist_ok=True)
        (ROOT / path).write_text(text, encoding="utf-8")
