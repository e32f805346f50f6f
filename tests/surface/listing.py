"""The public surface as lines of text. Run as a script, it prints that of the importable package."""

import contextlib
import dataclasses
import enum
import inspect
import io
import re
import sys
import tempfile
from pathlib import Path
from typing import get_args

import numpy as np
from safetensors.numpy import save_file

import adapterctl
import adapterctl.errors
import adapterctl.live
from adapterctl.cli.app import build_app, build_command, command_names
from adapterctl.cli.main import run

ERROR_HELPERS = ("missing_extra", "first_few", "counted", "human_size")


def list_surface():
    return sorted({*list_flags(), *list_python_names(), *list_json_fields(), *list_exit_statuses()})


def list_flags():
    root = build_command()
    yield from (f"flag {spelling}" for parameter in root.params for spelling in parameter.opts)
    for name in command_names():
        parameters = build_command(name).commands[name].params
        declared = inspect.signature(build_app(name).registered_commands[0].callback).parameters
        arguments = [p for p in parameters if p.param_type_name == "argument"]
        yield f"flag {name}: takes {[p.nargs for p in arguments]} arguments"
        yield f"flag {name}: requires {[p.opts for p in parameters if p.required and p not in arguments]}"
        for parameter in parameters:
            default = getattr(parameter.default, "value", parameter.default)
            for spelling in [f"#{arguments.index(parameter)}"] if parameter in arguments else parameter.opts:
                yield f"flag {name} {spelling}: default {default!r}, repeats {parameter.multiple}"
                for value in list_values(get_args(declared[parameter.name].annotation)[0]):
                    yield f"flag {name} {spelling}: takes {value}"


def list_values(kind):
    """The types or the words that a flag accepts."""
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    if get_args(kind):
        return [value for inner in get_args(kind) if inner is not type(None) for value in list_values(inner)]
    return [getattr(kind, "__name__", kind)]


def list_python_names():
    errors = [name for name in vars(adapterctl.errors) if name.endswith("Error")]
    for module, names in (
        (adapterctl, adapterctl.__all__),
        (adapterctl.live, adapterctl.live.__all__),
        (adapterctl.errors, [*errors, *ERROR_HELPERS]),
    ):
        for name in names:
            label, value = f"python {module.__name__}.{name}", getattr(module, name)
            yield label
            if not inspect.isclass(value):
                yield from list_parameters(label, value)
                continue
            yield from (f"{label}.{key}" for key in getattr(value, "__annotations__", ()))
            yield from (f"{label} is a {parent.__name__}" for parent in value.__mro__[1:-1])
            for key, method in inspect.getmembers(value, inspect.isfunction):
                if not key.startswith("_") or (key == "__init__" and issubclass(value, Exception)):
                    yield from list_parameters(f"{label}.{key}", method)
            if issubclass(value, Exception):
                yield f"status {name}: {value.exit_code}, with the code {value.default_code}"


def list_parameters(label, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{label}: requires {[p.name for p in parameters if p.default is p.empty]}"
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{label}({parameter.name}{default})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{label}({parameter.name}) is argument {place}"


def list_json_fields():
    for name in adapterctl.__all__:
        if name.islower():
            report = inspect.signature(getattr(adapterctl, name)).return_annotation
            yield from list_fields(f"json {name}", find_record(getattr(report, "__name__", report)))


def list_fields(label, record):
    for field in dataclasses.fields(record):
        yield f"{label}.{field.name}"
        for word in re.findall(r"[A-Z]\w+", str(field.type)):
            if inner := find_record(word):
                yield from list_fields(f"{label}.{field.name}", inner)


def find_record(name):
    """By its name alone, because an annotation may name a class that is imported only for type checkers."""
    for module in [module for key, module in sys.modules.items() if key.startswith("adapterctl.")]:
        if module.__name__.split(".")[1] in ("operations", "diagnoses"):
            found = vars(module).get(name)
            if dataclasses.is_dataclass(found) and found.__module__ == module.__name__:
                return found
    return None


def list_exit_statuses():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_file({"w": np.zeros(2, "float32")}, "a.safetensors")
        save_file({"w": np.ones(2, "float32")}, "b.safetensors")
        Path("empty.safetensors").touch()
        lines = ["--version", "merge", "inspect ./nowhere", "check empty.safetensors"]
        lines += [f"diff a.safetensors {other}.safetensors" for other in "ab"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return [f"status `{line}`: {run(line.split())}" for line in lines]


if __name__ == "__main__":
    print(*list_surface(), sep="\n")
