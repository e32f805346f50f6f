"""The globs, layers and blocks (IN04, MID, BASE) that choose tensors, or give some modules a weight."""

import fnmatch
import re
from collections.abc import Container, Iterable, Mapping

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import doubt
from adapterctl.storage.text import as_number

TEXT = "BASE"
"""All text encoders."""

_UNET_DEPTH = 3  # As in every release of Stable Diffusion.
_TEXT = re.compile(r"text_encoders?[._]|lora_te\d?_|conditioner\.|cond_stage_model\.")
_DENOISER = re.compile(r"transformer[._]|(model\.)?diffusion_model\.|lora_(unet|transformer)_")
_ROOT = r"(?:unet_|(?:model_)?diffusion_model_|(?:lora|oft)_unet_|lycoris_|(?:lora_)?transformer_(?:\d_)?)?"
_BY_LEVEL = re.compile(rf"{_ROOT}(down|up)_blocks_(\d)_(?:(?:resnets|attentions)_(\d)|\w+samplers)")
_NUMBERED = re.compile(rf"{_ROOT}(input|output|double|single|single_transformer|transformer)_blocks_(\d+)")
_STACKS = {"input": "IN", "output": "OUT", "double": "DOUBLE", "transformer": "DOUBLE"}
_MIDDLE = re.compile(rf"{_ROOT}mid(dle)?_block_")
_FIRST = re.compile(r"unet_conv_in")
_RANGE = re.compile(r"(IN|OUT|DOUBLE|SINGLE)(\d\d?)(?:\s*-\s*\1?(\d\d?))?")


def name_block(name: str) -> str | None:
    """Name the block that a module or a tensor is in, under its native name or diffusers'."""
    flat = name.replace(".", "_")
    if found := _BY_LEVEL.match(flat):
        number = _UNET_DEPTH * int(found[2]) + int(found[3] or _UNET_DEPTH - 1)
        return f"IN{number + 1:02}" if found[1] == "down" else f"OUT{number:02}"
    if found := _NUMBERED.match(flat):
        return f"{_STACKS.get(found[1], 'SINGLE')}{int(found[2]):02}"
    others = ((_MIDDLE, flat, "MID"), (_FIRST, flat, "IN00"), (_TEXT, name, TEXT))
    return next((block for pattern, text, block in others if pattern.match(text)), None)


def parse_blocks(text: str) -> list[str]:
    """List the blocks that a name or a range such as IN04-IN08 stands for. Other text gives none."""
    text = text.strip().upper()
    if found := _RANGE.fullmatch(text):
        return [f"{found[1]}{n:02}" for n in range(int(found[2]), int(found[3] or found[2]) + 1)]
    return {"MID": ["MID"], "M00": ["MID"], TEXT: [TEXT]}.get(text, [])


Globs = str | Iterable[str] | None
Layers = str | int | Iterable[int | str] | None


class Selection:
    """The tensors that `--include`, `--exclude` and `--layers` keep."""

    def __init__(self, include: Globs = (), exclude: Globs = (), layers: Layers = None) -> None:
        self._globs = {
            (flag, glob): re.compile(fnmatch.translate(glob))
            for flag, globs in (("--include", include), ("--exclude", exclude))
            for glob in _list_texts(globs)
        }
        self._has_include = any(flag == "--include" for flag, _ in self._globs)
        self._used: set[tuple[str, str]] = set()
        self.layers = _parse_layers(layers)
        self._has_numbers = any(isinstance(own, range) for own in self.layers.values())
        self._counts_text = self._counts_denoiser = False

    def __bool__(self) -> bool:
        return bool(self._globs or self.layers)

    def keeps(self, name: str, module: str | None = None) -> bool:
        """Whether the globs keep a tensor. `module` is what reports call the owner of the tensor `name`."""
        names = list_glob_names([name], module) if module else [name]
        matched = [key for key, pattern in self._globs.items() if any(map(pattern.match, names))]
        self._used.update(matched)
        flags = {flag for flag, _ in matched}
        return "--exclude" not in flags and ("--include" in flags or not self._has_include)

    def keeps_layer(self, name: str) -> bool:
        """Whether its layer is kept. A name outside the numbered layers, as an embedding's, always is."""
        if not self.layers:
            return True
        block, layer = name_block(name), layer_of(name)
        if self._has_numbers and block and block.startswith(("IN", "MID", "OUT")):
            raise UsageError(
                "--layers has numbers, and the blocks of a UNet have names",
                hint="Write them as IN04-IN08,MID,OUT00. BASE stands for the text encoders.",
            )
        if matched := [("--layers", text) for text, own in self.layers.items() if block in own]:
            self._used.update(matched)
            return True
        if layer is None:
            return block is None or (block == TEXT and self._has_numbers)
        self._counts_denoiser |= _DENOISER.match(name) is not None
        self._counts_text |= block == TEXT and self._has_numbers
        matched = [("--layers", text) for text, numbers in self.layers.items() if layer in numbers]
        self._used.update(matched)
        return bool(matched)

    def require_all_used(self) -> None:
        """Refuse a pattern that matched nothing. Call it once every name has been through `keeps`."""
        unused = [f"{flag} {glob}" for flag, glob in self._globs if (flag, glob) not in self._used]
        hint = "A glob must match the whole name, as in '*lm_head*'. `inspect --keys` lists the names."
        refuse_unused(unused, "a pattern matches no tensor", hint)
        if self._counts_text and self._counts_denoiser:
            raise UsageError(
                "the numbers of --layers would count the layers of both the denoiser and a text encoder",
                hint="Add BASE to the list to keep the text encoders whole, or pass --exclude BASE.",
            )
        if unused := [text for text in self.layers if ("--layers", text) not in self._used]:
            raise InputError(
                f"the input has nothing to keep in --layers {','.join(unused)}",
                code=Code.UNUSED_PATTERN,
                hint="Layers count from 0. `adapterctl inspect` shows which ones the input has.",
            )


def list_glob_names(keys: Iterable[str], module: str) -> list[str]:
    """All that a glob may match. With the final dot, `*.to_q.*` fits a module as it fits a key."""
    return [*keys, module, f"{module}.", *filter(None, [name_block(module)])]


def refuse_unused(patterns: list[str], message: str, hint: str) -> None:
    """Raise if there are `patterns` that matched nothing."""
    if patterns:
        raise InputError(message, code=Code.UNUSED_PATTERN, details=patterns, hint=hint)


def _list_texts(given: Globs) -> Iterable[str]:
    return [given] if isinstance(given, str) else given or ()


def _parse_layers(layers: Layers) -> dict[str, Container[object]]:
    if layers is None:
        return {}
    text = str(layers) if isinstance(layers, (str, int)) else ",".join(map(str, layers))
    ranges: dict[str, Container[object]] = {}
    for part in text.split(","):
        if blocks := parse_blocks(part):
            ranges[part.strip()] = blocks
            continue
        found = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(
                f"--layers {text} is not a list of layers",
                hint="Write it as 0-9,20, or as IN04-IN08,MID for a UNet.",
            )
        ranges[found[0]] = range(int(found[1]), int(found[2] or found[1]) + 1)
    return ranges


Scales = Globs | Mapping[str, float]

_NOT_ITS_EFFECT = (Code.RESIDUAL_BASE, Code.NO_FORMULA, Code.NOT_MERGEABLE)


class Reweighting:
    """The weights of `--scale GLOB=W`. Where several globs match a module, the last one counts."""

    def __init__(self, scales: Scales = None) -> None:
        if isinstance(scales, Mapping):
            scales = [f"{glob}={weight}" for glob, weight in scales.items()]
        self.weights = list(map(_parse_scale, _list_texts(scales)))
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.weights)

    def apply(self, adapter: Adapter) -> None:
        weights = {module: self._find_weight(module, u.sources) for module, u in adapter.updates.items()}
        changed = {module: weight for module, weight in weights.items() if weight != 1}
        is_opaque = any(fault.code in _NOT_ITS_EFFECT for fault in adapter.faults)
        scaled = {
            module: update
            for module, weight in changed.items()
            if not is_opaque and (update := adapter.updates[module].reweight(weight))
        }
        if fixed := [f"{name} ({adapter.updates[name].label})" for name in changed if name not in scaled]:
            raise UnsupportedError(
                f"{adapter.label}: --scale matches updates that depend on the base's values",
                code=Code.NOT_ADDITIVE,
                details=fixed,
                hint="Select them with --include, and merge them with a weight, as in ADAPTER:0.5.",
            )
        if unreached := [
            name
            for name in adapter.list_trained()
            if self._find_weight(name.rpartition(".")[0], [adapter.saved[name].source]) != 1
        ]:
            doubt(
                Code.NOT_WEIGHTED,
                f"{adapter.label}: --scale matches tensors that are saved whole, and scales only updates",
                "Narrow the glob, as in '*.lora_*', or give `merge` a weight, as in ADAPTER:0.5.",
                unreached,
            )
        if scaled:
            adapter.updates, adapter.scales = adapter.updates | scaled, weights
            adapter.configured_modules = frozenset()  # Its files no longer say what it does.

    def require_all_used(self) -> None:
        refuse_unused(
            [f"--scale {glob}" for glob, _ in self.weights if glob not in self._used],
            "a pattern matches no update",
            "A glob must match a whole key or module name, as in '*blocks.3.*'. "
            "`adapterctl inspect` lists the modules.",
        )

    def _find_weight(self, module: str, keys: Iterable[str]) -> float:
        names = list_glob_names(keys, module)
        found = 1.0
        for glob, weight in self.weights:
            if names[-1] in parse_blocks(glob) or any(fnmatch.fnmatchcase(name, glob) for name in names):
                self._used.add(glob)
                found = weight
        return found


def _parse_scale(text: str) -> tuple[str, float]:
    glob, _, number = text.rpartition("=")
    if (weight := as_number(number)) is None or not glob:
        hint = "Write it as '*blocks.3.*=0.5'."
        if weight is not None:
            hint = f"For the whole adapter, write --scale '*={weight:g}', or ADAPTER:{weight:g} in a merge."
        raise UsageError(f"--scale {text} is not a pattern of module names and a weight", hint=hint)
    return glob, float(number)
