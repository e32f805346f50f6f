"""`--include` and `--exclude`: globs on tensor names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from adapterctl.errors import Code, InputError


class Selection:
    def __init__(
        self, include: str | Iterable[str] | None = (), exclude: str | Iterable[str] | None = ()
    ) -> None:
        self._globs = {
            (flag, glob): re.compile(fnmatch.translate(glob))
            for flag, globs in (("--include", include), ("--exclude", exclude))
            for glob in ([globs] if isinstance(globs, str) else globs or ())
        }
        self._has_include = any(flag == "--include" for flag, _ in self._globs)
        self._used: set[tuple[str, str]] = set()

    def __bool__(self) -> bool:
        return bool(self._globs)

    def keeps(self, name: str) -> bool:
        matched = [key for key, pattern in self._globs.items() if pattern.match(name)]
        self._used.update(matched)
        flags = {flag for flag, _ in matched}
        return "--exclude" not in flags and ("--include" in flags or not self._has_include)

    def require_all_used(self) -> None:
        """Call once every name has been through `keeps`."""
        if unused := [f"{flag} {glob}" for flag, glob in self._globs if (flag, glob) not in self._used]:
            raise InputError(
                "a pattern matches no tensor",
                code=Code.UNUSED_PATTERN,
                details=unused,
                hint="A glob must match the whole name, as in '*lm_head*'. `inspect --keys` lists the names.",
            )
