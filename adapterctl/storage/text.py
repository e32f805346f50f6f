"""JSON and other text files, as editors on any system save them."""

import json
import math
from typing import Any

from packaging.version import Version

from adapterctl.errors import Code, InputError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, explain_input
from adapterctl.text import human_size

_LFS_POINTER = b"version https://git-lfs"

_NESTING = (dict, list)


def refuse_placeholder(label: str, head: bytes) -> None:
    """Raise for the things that a failed download leaves in a file's place."""
    if not head:
        raise explain_input(Code.TRUNCATED, f"{label} is empty")
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{label} is a Git LFS pointer, not the file itself",
            code=Code.LFS_POINTER,
            hint="Run `git lfs pull` in that repository.",
        )
    if head.lstrip()[:9].lower().startswith((b"<!doctype", b"<html")):
        raise InputError(
            f"{label} is a web page, not the file itself",
            code=Code.BAD_FORMAT,
            hint="Download it again from the raw link, logged in if the model is gated.",
        )


def explain_archive(label: str, kind: str, code: Code = Code.BAD_FORMAT) -> InputError:
    return InputError(
        f"{label} is a {kind} archive, not a weight file",
        code=code,
        hint="Unpack it, and name the folder or the file that comes out.",
    )


def read_bytes(file: InputFile) -> bytes:
    """All of a text file, still encoded."""
    file.prefetch()
    if file.size > limits.TEXT_BYTES:
        raise InputError(f"{file.label} is larger than {human_size(limits.TEXT_BYTES)}", code=Code.LIMIT)
    data = file.read(0, file.size)
    refuse_placeholder(file.label, data[:64])
    return data


def read_text(file: InputFile) -> str:
    data = read_bytes(file)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _explain_encoding(file.label, error) from None


def _explain_encoding(label: str, error: UnicodeDecodeError) -> InputError:
    return InputError(
        f"{label} is not UTF-8 or UTF-16 text (byte {error.start})",
        code=Code.BAD_ENCODING,
        hint="Save it as UTF-8.",
    )


def parse_json(text: str | bytes, label: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_refuse_conflicts)
        _check_depth(value)
    except UnicodeDecodeError as error:
        raise _explain_encoding(label, error) from None
    except RecursionError:
        raise limits.explain_depth(label) from None
    except ValueError as error:
        raise explain_input(Code.BAD_JSON, f"{label} is not valid JSON: {error}") from None
    return value


def read_report(file: InputFile) -> dict[str, Any] | None:
    """The fields of a file that `--report` wrote, or None for any other file."""
    try:
        values = read_json_object(file) if b'"schema"' in file.read(0, 16) else {}
    except InputError:
        return None
    is_ours = list(values)[:3] == ["schema", "command", "ok"] and isinstance(values["schema"], int)
    return values if is_ours and isinstance(values["ok"], bool) else None


def read_json_object(file: InputFile) -> dict[str, Any]:
    return parse_json_object(read_bytes(file), file.label)


def parse_json_object(data: bytes, label: str) -> dict[str, Any]:
    value = parse_json(data, label)
    if not isinstance(value, dict):
        raise explain_input(Code.BAD_JSON, f"{label} does not hold a JSON object")
    return value


def encode_json(value: Any) -> bytes:
    # Key order is kept: in peft's pattern maps the first match wins.
    return (json.dumps(value, indent=2) + "\n").encode()


def _check_depth(value: Any) -> None:
    level = [value] if type(value) in _NESTING else []
    for _ in range(limits.JSON_DEPTH + 1):
        children = (item.values() if type(item) is dict else item for item in level)
        if not (level := [child for own in children for child in own if type(child) in _NESTING]):
            return
    raise RecursionError


def as_number(value: Any) -> float | None:
    """A finite number, also when it was written as a string."""
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def as_release(value: Any) -> tuple[int, ...] | None:
    """A version's major, minor and micro numbers. A development build of peft adds `@` and its commit."""
    try:
        version = Version(str(value).partition("@")[0])
    except ValueError:
        return None
    return (version.major, version.minor, version.micro) if len(version.release) > 1 else None


def as_flag(value: Any) -> bool | None:
    """True or false, also when it was written as a string or a digit."""
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower())


def _refuse_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise ValueError(f"{key!r} appears twice with different values")
    return result


def read_leniently(folder: Folder, name: str) -> Any:
    """The value in a JSON file, or None if it is missing or damaged."""
    try:
        return parse_json(read_bytes(folder.file(name)), name) if folder.has(name) else None
    except InputError as error:
        if error.code.startswith("bucket-"):  # The file may be sound.
            raise
        return None


def as_section(value: Any) -> dict[str, Any]:
    """A part of a config that holds further fields. Anything else counts as an empty one."""
    return value if isinstance(value, dict) else {}
