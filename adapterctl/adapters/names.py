"""Dotted names, compared by whole segments. In a diffusion adapter, the first segment is a component."""

import re
from collections.abc import Iterable, Iterator

# DDP and DeepSpeed, torch.compile, FSDP, activation checkpointing, Lightning.
WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
)
PEFT_PREFIX = "base_model.model."
# Of the models that transformers ships, LeViT alone has a layer that is called `module`.
_OWN_MODULE = re.compile(r"^(?!module\.).*stages\.\d+\.layers\.\d+\.module\.")
_NUMBER = re.compile(r"\.[0-9]{1,9}(?![^.])")


def unwrapped(name: str) -> str:
    """`name` without wrapper segments and peft's prefix, wherever and however often they occur."""
    rest = name.removeprefix(PEFT_PREFIX)
    if "base_model" not in rest and "module" not in rest and "_orig_mod" not in rest:
        return rest  # Nearly every name, and a model may have hundreds of thousands.
    wrappers = WRAPPERS - {"module"} if _OWN_MODULE.search(name) else WRAPPERS
    segments = [segment for segment in name.split(".") if segment not in wrappers] or [name]
    index = 0
    while index < len(segments) - 2:
        if segments[index : index + 2] != ["base_model", "model"]:
            index += 1
        elif set(segments[:index]) <= {"model", "base_model"}:  # A trainer's own attribute for the model.
            segments, index = segments[index + 2 :], 0
        else:
            del segments[index : index + 2]
    return ".".join(segments)


def tails(name: str) -> Iterator[str]:
    """Yield a name and its endings: `a.b.c`, `b.c`, `c`."""
    while name:
        yield name
        name = name.partition(".")[2]


def parents(name: str) -> Iterator[str]:
    """Yield the modules around a name, innermost first: `a.b`, `a`."""
    while name := name.rpartition(".")[0]:
        yield name


def is_under(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(prefix + ".")


def is_number(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 10


def layer_of(name: str) -> int | None:
    return next((int(segment) for segment in name.split(".") if is_number(segment)), None)


def pattern_of(name: str) -> str:
    """`name` with each number as `*`, which groups a module over its layers."""
    return _NUMBER.sub(".*", f".{name}")[1:]


def number_ranges(numbers: Iterable[int]) -> str:
    """Spell numbers as ranges, such as `0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


NATIVE = "diffusion_model"
"""In the place of a component: a denoiser under its native names."""


TRANSFORMERS = r"transformer(?:_[2-9]|_ref)?|unconditional_transformer"


SIDE_MODELS = ("text_conditioner", "connectors")
"""diffusers keeps these apart from the denoiser, and the original code does not."""


_COMPONENT = re.compile("|".join((r"(?:unet|text_encoder)(?:_[2-9])?", TRANSFORMERS, *SIDE_MODELS)))


def is_component(name: str) -> bool:
    return _COMPONENT.fullmatch(name) is not None


def is_transformer(component: str) -> bool:
    return re.fullmatch(TRANSFORMERS, component) is not None


def is_text_encoder(component: str) -> bool:
    return component.startswith("text_encoder")


def get_component(name: str) -> str:
    """The component that a name starts with, or an empty string."""
    first, dot, _ = name.partition(".")
    return first if dot and (first == NATIVE or is_component(first)) else ""
