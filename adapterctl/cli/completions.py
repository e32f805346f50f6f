"""Static completion scripts, so that pressing Tab never starts Python."""

import re
from dataclasses import dataclass

from adapterctl.cli.commands import COMMANDS, Command
from adapterctl.commands.command import Report
from adapterctl.commands.options import Flag, Option

_HELP = Option("help", bool, False, False, Flag("Show the help.", short="-h"))


@dataclass(kw_only=True)
class CompletionsReport(Report):
    script: str
    """The text of the completion script."""


def completions(shell: str) -> CompletionsReport:
    lines = {"bash": _write_bash, "zsh": _write_zsh, "fish": _write_fish}[shell]()
    # zsh reads its #compdef from the first line.
    lines.insert(shell == "zsh", f"# Made by `adapterctl completions {shell}`.")
    return CompletionsReport(script="\n".join(lines) + "\n")


def list_flags(command: Command) -> list[Option]:
    return [*(option for option in command.list_options() if option.names and option.help), _HELP]


def _takes_path(option: Option) -> bool:
    return not option.flag.choices and (option.positional or option.metavar in ("PATH", "FILE", "DIR"))


def _write_bash() -> list[str]:
    lines = [
        "_adapterctl() {",
        "  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} words='' paths='' line",
        "  # bash splits --flag=value at the equals sign.",
        "  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD-2]}",
        "  [[ $word == = ]] && word=''",
        "  if ((COMP_CWORD == 1)); then",
        f"    words='{' '.join(command.name for command in COMMANDS)} --help --version'",
        "  else",
        "    case ${COMP_WORDS[1]} in",
    ]
    for command in COMMANDS:
        lines += [f"      {command.name})", "        case $previous in"]
        lines += [
            f"          {'|'.join(f.names)}) {_write_bash_values(f)} ;;"
            for f in list_flags(command)
            if f.metavar
        ]
        flags = " ".join(name for option in list_flags(command) for name in option.names)
        lines += [
            f"          *) if [[ $word == -* ]]; then words='{flags}'",
            f"             else {_write_bash_values(command.list_options()[0])}; fi ;;",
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


def _write_bash_values(option: Option) -> str:
    return "paths=1" if _takes_path(option) else f"words='{' '.join(option.flag.choices)}'"


def _write_zsh() -> list[str]:
    lines = ["#compdef adapterctl", "_adapterctl() {", "  if ((CURRENT == 2)); then", "    local -a names=("]
    lines += [f"      '{command.name}:{_escape_for_zsh(command.summary)}'" for command in COMMANDS]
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
    for command in COMMANDS:
        specs = [
            f"'{'*' if option.flag.repeats else ''}{name}{'=' if option.metavar and len(name) > 2 else ''}"
            f"[{_escape_for_zsh(option.help)}]{_write_zsh_values(option) if option.metavar else ''}'"
            for option in list_flags(command)
            for name in option.names
        ]
        arguments = [option for option in command.list_options() if option.positional]
        specs += [f"'{'*' if each.flag.repeats else ''}{_write_zsh_values(each)}'" for each in arguments]
        lines += [f"    {command.name}) _arguments \\", *(f"      {spec} \\" for spec in specs), "      ;;"]
    return [
        *lines,
        "  esac",
        "}",
        'if [[ $funcstack[1] == _adapterctl ]]; then _adapterctl "$@"',
        "else compdef _adapterctl adapterctl; fi",
    ]


def _write_zsh_values(option: Option) -> str:
    if _takes_path(option):
        return ":path:_files"
    return f":value:({' '.join(option.flag.choices)})" if option.flag.choices else ":value: "


def _escape_for_zsh(text: str) -> str:
    return re.sub(r"([\[\]:\\])", r"\\\1", text).replace("'", "'\\''")


def _write_fish() -> list[str]:
    start = "complete -c adapterctl"
    lines = [f"{start} -f", f"{start} -n __fish_use_subcommand -l version -d 'Print the version.'"]
    for command in COMMANDS:
        inside = f"{start} -n '__fish_seen_subcommand_from {command.name}'"
        lines += [
            f"{start} -n __fish_use_subcommand -a {command.name} -d {_quote_for_fish(command.summary)}",
            f"{inside} {_write_fish_values(command.list_options()[0])}",
        ]
        for option in list_flags(command):
            names = " ".join(f"-l {name[2:]}" if len(name) > 2 else f"-s {name[1]}" for name in option.names)
            values = f" -r {_write_fish_values(option)}" if option.metavar else ""
            lines.append(f"{inside} {names}{values} -d {_quote_for_fish(option.help)}")
    return lines


def _write_fish_values(option: Option) -> str:
    if _takes_path(option):
        return "-F"
    return f"-f -a '{' '.join(option.flag.choices)}'" if option.flag.choices else "-f"


def _quote_for_fish(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
