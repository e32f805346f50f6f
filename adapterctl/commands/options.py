"""The options that commands share. Each field is both a flag and a keyword of the Python function."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any, NamedTuple, get_args

from adapterctl.adapters.selection import Layers, Scales
from adapterctl.containers.checkpoint import Source
from adapterctl.errors import Code, UsageError

Weighted = Source | tuple[Source, float]
"""A path, `path:0.5`, or a path and its weight."""
Names = str | Iterable[str] | None
"""The value of a repeatable flag."""

READING = "Reading"
WRITING = "Writing"


@dataclass(frozen=True)
class Flag:
    """How a field appears on the command line. A positional field becomes an argument."""

    help: str
    metavar: str | None = None
    """Shell completion offers paths for PATH, FILE and DIR."""
    panel: str | None = None
    short: str | None = None
    choices: Sequence[str] = ()
    more_in_python: bool = False
    """Whether the Python function takes more spellings than `choices`, and checks them itself."""
    repeats: bool = False
    is_output: bool = False
    """Every other flag that takes a path names an input, which no output may replace."""


class Option(NamedTuple):
    """A field of an options type."""

    name: str
    type: Any
    default: Any
    """`dataclasses.MISSING` if it is required."""
    positional: bool
    flag: Flag
    """It has no help if only the Python function takes this keyword."""

    @property
    def spelling(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def names(self) -> list[str]:
        """The spellings of a flag, the long one last. An argument has none."""
        return [] if self.positional else [*filter(None, [self.flag.short]), self.spelling]

    @property
    def metavar(self) -> str:
        """What stands for the value in the manual. A switch takes none."""
        return "" if self.type is bool else "|".join(self.flag.choices) or self.flag.metavar or ""

    @property
    def help(self) -> str:
        return f"{self.flag.help} May be repeated." if self.flag.repeats and self.names else self.flag.help


@dataclass(frozen=True)
class Options:
    """Subclasses must not postpone their annotations, which are read as objects."""

    @classmethod
    def describe(cls) -> list[Option]:
        """Arguments first, then the required flags, the command's own, and those that it shares."""
        found = []
        for field in fields(cls):
            kind, flag = get_args(field.type)
            found.append(Option(field.name, kind, field.default, not field.kw_only, flag))
        own = cls.__annotations__
        return sorted(found, key=lambda o: (not o.positional, o.default is not MISSING, o.name not in own))

    def __post_init__(self) -> None:
        for option in self.describe():
            value, flag = getattr(self, option.name), option.flag
            if flag.choices and not flag.more_in_python and (value or option.default is not None):
                object.__setattr__(self, option.name, match_choice(option.spelling, value, flag.choices))
        self.validate()

    def validate(self) -> None:
        """Refuse values that make no sense together, whatever the files hold."""

    def refuse_flags(self, names: Iterable[str], reason: str, hint: str = "Leave that out.") -> None:
        """Refuse those of these flags that are set, where they would have no effect."""
        options = [option for option in self.describe() if option.name in set(names)]
        if given := [o.spelling for o in options if getattr(self, o.name) not in (o.default, None, [], {})]:
            raise UsageError(f"{reason}, so {' and '.join(given)} would do nothing", hint=hint)


def match_choice(flag: str, value: str, choices: Sequence[str]) -> str:
    """`value` in lower case, if it is one of `choices`."""
    if (choice := str(value).lower()) not in choices:
        raise UsageError(f"{flag} {value} is not known", hint=f"Use one of: {', '.join(choices)}.")
    return choice


def list_input_paths(options: Iterable[Option], values: Mapping[str, Any]) -> Iterator[str]:
    """The paths that a command was given, but for those of its outputs."""
    for option in options:
        if _takes_path(option.type) and not option.flag.is_output:
            yield from _list_paths(values.get(option.name))


def _takes_path(kind: Any) -> bool:
    return kind == os.PathLike[str] or any(map(_takes_path, get_args(kind)))


def _list_paths(value: Any) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        yield (path := os.fspath(value))
        if weighted := re.fullmatch(r"(.+):[-+\d.eE]+", path):
            yield weighted[1]
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _list_paths(item)


def list_names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


_JOBS = "Use this many worker threads. The default is one per core, up to 8."
ReadingJobs = Annotated[int | None, Flag(_JOBS, "N", READING, "-j")]
BaseModel = Annotated[Source | None, Flag("The base model, as a folder, a file or a Hub id.", "PATH")]
ResidualBase = Annotated[
    bool, Flag("State that the base is the residual model that PiSSA or a similar method trained on.")
]
TrustRemoteCode = Annotated[
    bool, Flag("Allow the model code that comes with the base to run.", panel=READING)
]
Tag = Annotated[
    str | None, Flag("Read the shards of this step, not those that the file `latest` names.", "STEP", READING)
]
RunCheckpoint = Annotated[
    str | int | None,
    Flag(
        "Read this checkpoint of a trainer's output folder: best, last or a step's number.", "WHICH", READING
    ),
]
Device = Annotated[str, Flag("Compute on cpu (the default), cuda or cuda:N.", "DEVICE", WRITING)]


Allow = Annotated[
    Names, Flag("Go on despite this finding. The report and the receipt record it.", "CODE", repeats=True)
]


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """Which adapter a path means. Learned prefixes, which have no alpha, take only these."""

    revision: Annotated[str | None, Flag("Use this branch, tag or commit of a Hub id.", "REV", READING)] = (
        None
    )
    adapter_name: Annotated[
        str | None, Flag("Use this adapter, if the input holds several.", "NAME", READING)
    ] = None
    config: Annotated[
        Source | None, Flag("Use this adapter_config.json in place of the input's own.", "FILE", READING)
    ] = None


@dataclass(frozen=True, kw_only=True)
class ReaderOptions(SourceOptions):
    """Shared by every command that reads an adapter."""

    checkpoint: RunCheckpoint = None
    alpha: Annotated[
        float | None, Flag("Use this lora_alpha for an input that does not state its own.", "X", READING)
    ] = None
    ignore_field: Annotated[
        Names, Flag("Accept this config field although it is unknown.", "NAME", READING, repeats=True)
    ] = ()
    scale: Annotated[
        Scales, Flag("Multiply the updates of the modules that match by W.", "GLOB=W", READING, repeats=True)
    ] = ()
    family: Annotated[
        str | None,
        Flag("Take a diffusion adapter to be for this family of models, such as wan.", "NAME", READING),
    ] = None
    component: Annotated[
        str | None,
        Flag("Take a diffusion adapter to be for this component, such as transformer_2.", "NAME", READING),
    ] = None


DIFFUSION_FLAGS = ("family", "component")
ADAPTER_FLAGS = ("alpha", "ignore_field", "scale", *DIFFUSION_FLAGS)
"""Those that mean nothing for a whole model."""


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    include: Annotated[Names, Flag("Use only the tensors that match.", "GLOB", READING, repeats=True)] = ()
    exclude: Annotated[Names, Flag("Leave out the tensors that match.", "GLOB", READING, repeats=True)] = ()
    layers: Annotated[
        Layers, Flag("Keep the updates of only these layers, as in 0-9,20 or IN04,MID.", "LIST", READING)
    ] = None


@dataclass(frozen=True, kw_only=True)
class WriterOptions(SelectionOptions):
    """Shared by every command that writes."""

    output: Annotated[
        Source,
        Flag(
            "Write this folder, or one file if the name ends in .safetensors or .gguf.",
            "PATH",
            WRITING,
            "-o",
            is_output=True,
        ),
    ]
    jobs: Annotated[int | None, Flag(_JOBS, "N", WRITING, "-j")] = None
    force: Annotated[bool, Flag("Replace a model or adapter at the output path.", None, WRITING, "-f")] = (
        False
    )
    dry_run: Annotated[bool, Flag("Plan and check, but write nothing.", None, WRITING, "-n")] = False
    allow: Allow = ()
    distributed: Annotated[bool, Flag("")] = False
    """Whether to share the work with the other processes of a launcher."""


Dtype = Annotated[
    str | None,
    Flag(
        "Store floating-point tensors in this type. By default they keep their own.",
        panel=WRITING,
        choices=("bfloat16", "float16", "float32"),
        more_in_python=True,
    ),
]
MaxShardSize = Annotated[
    str | int | None, Flag("Split the weights into files of at most this size, such as 5GB.", "SIZE", WRITING)
]


def list_allowed(options: Options) -> list[str]:
    """List the codes of `--allow`, which may also be separated by commas."""
    given = [
        code.strip().lower() for text in list_names(getattr(options, "allow", ())) for code in text.split(",")
    ]
    for code in set(given) - set(Code):
        close = difflib.get_close_matches(code, list(Code), 1)
        hint = f"Did you mean {close[0]}?" if close else "Use the code that the error names."
        raise UsageError(f"--allow {code} names no finding", hint=hint)
    return given
