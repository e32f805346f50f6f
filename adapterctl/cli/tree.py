"""The command tree as plain data, from which completions and the reference are made."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args, get_origin

import typer

from adapterctl.cli.app import build_app

_PATH_METAVARS = ("PATH", "FILE", "DIR")


class Parameter(NamedTuple):
    names: tuple[str, ...]
    """A flag's spellings, the long one last. Empty for an argument."""
    metavar: str | None
    """None for a switch."""
    help: str
    choices: tuple[str, ...]
    repeats: bool

    @property
    def takes_path(self) -> bool:
        return not self.choices and (not self.names or self.metavar in _PATH_METAVARS)


class Command(NamedTuple):
    name: str
    help: str
    arguments: list[Parameter]
    flags: list[Parameter]

    @property
    def summary(self) -> str:
        return self.help.partition("\n")[0]


def command_tree() -> list[Command]:
    app = build_app()
    root: Any = typer.main.get_command(app)
    types = {command.name: command.callback.__annotations__ for command in app.registered_commands}
    help_flag = Parameter(("-h", "--help"), None, "Show the help.", (), False)
    commands = []
    for name, command in root.commands.items():
        parameters = [
            _describe_parameter(p, _list_choices(types[name][p.name]))
            for p in command.params
            if not getattr(p, "hidden", False)
        ]
        flags = [*(p for p in parameters if p.names), help_flag]
        commands.append(Command(name, command.help, [p for p in parameters if not p.names], flags))
    return commands


def _list_choices(annotation: Any) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for inner in get_args(annotation) for choice in _list_choices(inner))


def _describe_parameter(parameter: Any, choices: tuple[str, ...]) -> Parameter:
    is_flag = parameter.param_type_name == "option"
    metavar = "|".join(choices) or parameter.metavar or parameter.name.upper()
    return Parameter(
        tuple(sorted(parameter.opts, key=len)) if is_flag else (),
        None if getattr(parameter, "is_flag", False) else metavar,
        parameter.help or "",
        choices,
        bool(parameter.multiple or parameter.nargs == -1),
    )
