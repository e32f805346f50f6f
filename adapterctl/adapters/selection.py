"""`--include` and `--exclude`, which are globs on tensor names, and `--layers`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from adapterctl.adapters.names import layer_of
from adapterctl.errors import Code, InputError, UsageError

Layers = str | int | Iterable[int] | None


class Selection:
    def __init__(
        self,
        include: str | Iterable[str] | None = (),
        exclude: str | Iterable[str] | None = (),
        layers: Layers = None,
    ) -> None:
        self._globs = {
            (flag, glob): re.compile(fnmatch.translate(glob))
            for flag, globs in (("--include", include), ("--exclude", exclude))
            for glob in ([globs] if isinstance(globs, str) else globs or ())
        }
        self._has_include = any(flag == "--include" for flag, _ in self._globs)
        self._used: set[tuple[str, str]] = set()
        self.layers = _parse_layers(layers)

    def __bool__(self) -> bool:
        return bool(self._globs or self.layers)

    def keeps(self, name: str, module: str | None = None) -> bool:
        """`module` is what reports call the owner of the tensor `name`."""
        names = list_glob_names([name], module) if module else [name]
        matched = [key for key, pattern in self._globs.items() if any(map(pattern.match, names))]
        self._used.update(matched)
        flags = {flag for flag, _ in matched}
        return "--exclude" not in flags and ("--include" in flags or not self._has_include)

    def keeps_layer(self, name: str) -> bool:
        """A name outside the numbered layers, such as an embedding's, is always kept."""
        if not self.layers or (layer := layer_of(name)) is None:
            return True
        matched = [("--layers", text) for text, numbers in self.layers.items() if layer in numbers]
        self._used.update(matched)
        return bool(matched)

    def require_all_used(self) -> None:
        """Call once every name has been through `keeps`."""
        if unused := [f"{flag} {glob}" for flag, glob in self._globs if (flag, glob) not in self._used]:
            raise InputError(
                "a pattern matches no tensor",
                code=Code.UNUSED_PATTERN,
                details=unused,
                hint="A glob must match the whole name, as in '*lm_head*'. `inspect --keys` lists the names.",
            )
        if unused := [text for text in self.layers if ("--layers", text) not in self._used]:
            raise InputError(
                f"the input has nothing to keep in --layers {','.join(unused)}",
                code=Code.UNUSED_PATTERN,
                hint="Layers count from 0. `adapterctl inspect` shows which ones the input has.",
            )


def list_glob_names(keys: Iterable[str], module: str) -> list[str]:
    """All that a glob may match. With the final dot, `*.to_q.*` fits a module as it fits a key."""
    return [*keys, module, f"{module}."]


def _parse_layers(layers: Layers) -> dict[str, range]:
    if layers is None:
        return {}
    text = str(layers) if isinstance(layers, (str, int)) else ",".join(map(str, layers))
    ranges = {}
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(f"--layers {text} is not a list of layers", hint="Write it as 0-9,20.")
        ranges[found[0]] = range(int(found[1]), int(found[2] or found[1]) + 1)
    return ranges
