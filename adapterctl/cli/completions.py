"""Static completion scripts, so that pressing Tab never starts Python."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple, get_args, get_origin

import typer

from adapterctl.cli.app import EXAMPLES_HEADING, build_app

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
        text = command.help.partition(EXAMPLES_HEADING)[0]
        commands.append(Command(name, text, [p for p in parameters if not p.names], flags))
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


_NOTICE = "# Made by `adapterctl completions {}`."


def script(shell: str) -> str:
    lines = {"bash": _write_bash, "zsh": _write_zsh, "fish": _write_fish}[shell](command_tree())
    lines.insert(
        1 if shell == "zsh" else 0, _NOTICE.format(shell)
    )  # zsh reads its #compdef from the first line.
    return "\n".join(lines) + "\n"


def _write_bash(commands: list[Command]) -> list[str]:
    lines = [
        "_adapterctl() {",
        "  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} words='' paths='' line",
        "  # bash splits --flag=value at the equals sign.",
        "  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD-2]}",
        "  [[ $word == = ]] && word=''",
        "  if ((COMP_CWORD == 1)); then",
        f"    words='{' '.join(command.name for command in commands)} --help --version'",
        "  else",
        "    case ${COMP_WORDS[1]} in",
    ]
    for command in commands:
        lines += [f"      {command.name})", "        case $previous in"]
        lines += [
            f"          {'|'.join(f.names)}) {_write_bash_values(f)} ;;" for f in command.flags if f.metavar
        ]
        flags = " ".join(name for flag in command.flags for name in flag.names)
        lines += [
            f"          *) if [[ $word == -* ]]; then words='{flags}'",
            f"             else {_write_bash_values(command.arguments[0])}; fi ;;",
            "        esac ;;",
        ]
    return [
        *lines,
        "    esac",
        "  fi",
        "  COMPREPLY=()",
        "  [[ -n $paths ]] && compopt -o filenames 2>/dev/null",
        '  while IFS= read -r line; do COMPREPLY+=("$line"); done < <(',
        '    if [[ -n $paths ]]; then compgen -f -- "$word"; else compgen -W "$words" -- "$word"; fi',
        "  )",
        "}",
        "complete -F _adapterctl adapterctl",
    ]


def _write_bash_values(parameter: Parameter) -> str:
    return "paths=1" if parameter.takes_path else f"words='{' '.join(parameter.choices)}'"


def _write_zsh(commands: list[Command]) -> list[str]:
    lines = ["#compdef adapterctl", "_adapterctl() {", "  if ((CURRENT == 2)); then", "    local -a names=("]
    lines += [f"      '{command.name}:{_escape_for_zsh(command.summary)}'" for command in commands]
    lines += [
        "      '--help:Show the help.' '--version:Print the version.'",
        "    )",
        "    _describe command names",
        "    return",
        "  fi",
        "  shift words",
        "  ((CURRENT--))",
        "  case $words[1] in",
    ]
    for command in commands:
        specs = [
            f"'{'*' if flag.repeats else ''}{name}{'=' if flag.metavar and len(name) > 2 else ''}"
            f"[{_escape_for_zsh(flag.help)}]{_write_zsh_values(flag) if flag.metavar else ''}'"
            for flag in command.flags
            for name in flag.names
        ]
        specs += [f"'{'*' if each.repeats else ''}{_write_zsh_values(each)}'" for each in command.arguments]
        lines += [f"    {command.name}) _arguments \\", *(f"      {spec} \\" for spec in specs), "      ;;"]
    return [
        *lines,
        "  esac",
        "}",
        'if [[ $funcstack[1] == _adapterctl ]]; then _adapterctl "$@"',
        "else compdef _adapterctl adapterctl; fi",
    ]


def _write_zsh_values(parameter: Parameter) -> str:
    if parameter.takes_path:
        return ":path:_files"
    return f":value:({' '.join(parameter.choices)})" if parameter.choices else ":value: "


def _escape_for_zsh(text: str) -> str:
    return re.sub(r"([\[\]:\\])", r"\\\1", text).replace("'", "'\\''")


def _write_fish(commands: list[Command]) -> list[str]:
    start = "complete -c adapterctl"
    lines = [f"{start} -f", f"{start} -n __fish_use_subcommand -l version -d 'Print the version.'"]
    for command in commands:
        inside = f"{start} -n '__fish_seen_subcommand_from {command.name}'"
        lines += [
            f"{start} -n __fish_use_subcommand -a {command.name} -d {_quote_for_fish(command.summary)}",
            f"{inside} {_write_fish_values(command.arguments[0])}",
        ]
        for flag in command.flags:
            names = " ".join(f"-l {name[2:]}" if len(name) > 2 else f"-s {name[1]}" for name in flag.names)
            values = f" -r {_write_fish_values(flag)}" if flag.metavar else ""
            lines.append(f"{inside} {names}{values} -d {_quote_for_fish(flag.help)}")
    return lines


def _write_fish_values(parameter: Parameter) -> str:
    if parameter.takes_path:
        return "-F"
    return f"-f -a '{' '.join(parameter.choices)}'" if parameter.choices else "-f"


def _quote_for_fish(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
