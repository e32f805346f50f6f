"""The licences of an output's inputs: their files, and what their cards and headers state."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Entry, make_entry
from adapterctl.containers.sidecars import LICENCE_FILE
from adapterctl.containers.sources import list_homes
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.plan.model_card import MODEL_CARD, edit_card_fields, list_texts, read_card_fields
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.storage.files import InputFile, has_same_content
from adapterctl.storage.text import read_text

HEADER_LICENCES = ("modelspec.license", "general.license")


def carry_licence(plan: Plan, name: str, file: InputFile, folder: str, start: str, is_own: bool) -> None:
    """Add a licence file, and replace none. One that is not the output's own gets its input's name added."""
    path, owner = PurePosixPath(name), re.sub(r"[^\w-]+", "-", PurePosixPath(start).name).strip("-")
    suffix = path.suffix if path.suffix[1:].isalpha() and path.suffix.islower() else ""
    # In capitals, the name is known for a licence's whatever follows it.
    stem = folder + (name.removesuffix(suffix) if "/" in name else name.removesuffix(suffix).upper())
    if has_same_content(file, plan.files.get(folder + name)):
        return
    further = (f"{stem}-{owner or 'adapter'}{f'-{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
    names = itertools.chain([folder + name] * is_own, further)
    free = next(one for one in names if one not in plan.files or has_same_content(file, plan.files[one]))
    plan.files[free], plan.carried[free] = file, start + name


def find_licences(checkpoint: Checkpoint, others: Sequence[Checkpoint] = ()) -> list[str]:
    """The Hub's ids of the licences that it states. A licence file that `others` lack counts as `other`."""
    for folder in list_homes(checkpoint):
        with contextlib.suppress(InputError):
            card = read_card_fields(folder.file(MODEL_CARD)) if folder.has(MODEL_CARD) else {}
            if stated := list_texts(card.get("license")):
                return stated
    for key in HEADER_LICENCES:
        if text := checkpoint.header.get(key, str) if checkpoint.header else checkpoint.metadata.get(key):
            return text.split(" AND ")
    shared = [file for other in others if other is not checkpoint for file in _list_files(other)]
    is_new = any(not any(has_same_content(file, one) for one in shared) for file in _list_files(checkpoint))
    return ["other"] if is_new else []


def join_licences(first: Sequence[str], further: Iterable[str]) -> list[str]:
    """The terms of one input are not those of the whole, so a `first` without any counts as `unknown`."""
    further = list(further)
    return list(dict.fromkeys([*(first or ["unknown"] * bool(further)), *further]))


def name_for_hub(licences: Iterable[str]) -> list[str]:
    """A header may describe its licence in words, and the Hub refuses a card that does."""
    return [name.lower() if re.fullmatch(r"[\w.+-]+", name) else "other" for name in licences]


def state_licences(plan: Plan, inputs: Sequence[Checkpoint], folder: str = "") -> None:
    """Make the card and the headers that came from the first of `inputs` state the licences of them all."""
    further = [name for other in inputs[1:] for name in find_licences(other, inputs[:1])]
    if not further:
        return
    ids = name_for_hub([*find_licences(inputs[0], inputs[1:]), *further])  # The card may be a later input's.
    if isinstance(card := plan.files.get(folder + MODEL_CARD), InputFile):
        with contextlib.suppress(InputError):
            text = edit_card_fields(
                read_text(card),
                lambda field, texts: join_licences(texts, ids) if field == "license" else texts,
            )
            if text != read_text(card):
                plan.files[folder + MODEL_CARD] = text.encode()
                note(
                    Code.LICENCES_DIFFER,
                    f"{folder}{MODEL_CARD} lists the licences of all inputs, which differ",
                )
    for name, file in plan.files.items():
        if isinstance(file, TensorFile) and name.startswith(folder):
            for key in file.metadata.keys() & HEADER_LICENCES:
                old = file.metadata[key]
                stated = str(old.value if isinstance(old, Entry) else old).split(" AND ")
                new = " AND ".join(join_licences(stated, further))
                if new != " AND ".join(stated):
                    note(
                        Code.LICENCES_DIFFER,
                        f"the header's {key} is now {new}, as the inputs' licences differ",
                    )
                file.metadata = {**file.metadata, key: make_entry(new) if isinstance(old, Entry) else new}


def _list_files(checkpoint: Checkpoint) -> list[InputFile]:
    homes = list_homes(checkpoint)
    return [home.file(name) for home in homes for name in home.files() if LICENCE_FILE.fullmatch(name)]
