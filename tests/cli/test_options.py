"""One declaration gives a flag, a keyword and a line of the reference."""

import dataclasses
import inspect
import pydoc
from typing import Annotated, get_type_hints

import pytest

import adapterctl
from adapterctl.commands.command import Report, command
from adapterctl.commands.merge import MergeOptions
from adapterctl.commands.options import Flag
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from docs.generate import generate_files


def test_a_new_field_is_a_new_flag_and_keyword(cli, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wider(MergeOptions):
        shade: Annotated[str, Flag("Use this shade.", choices=("light", "dark"))] = "light"

    @command(Wider)
    def merge(options: Wider) -> Report:
        for text in (options.shade, *options.adapters):
            note(Code.KEPT_AS_IS, text)
        return Report()

    monkeypatch.setattr(adapterctl, "merge", merge)
    assert cli("merge", "a", "-o", "out", "--shade", "DARK", "--json").json["notes"] == ["dark", "a"]
    assert merge(["a"], output="out").notes == ["light", "a"]
    with pytest.raises(adapterctl.UsageError, match="--shade grey is not known"):
        merge(["a"], output="out", shade="grey")


def test_functions_show_their_true_signatures():
    text = pydoc.render_doc(adapterctl.diff, renderer=pydoc.plaintext)
    assert "atol: float = 0.0" in text and "Compare two models" in text
    assert list(inspect.signature(adapterctl.diff).parameters)[:3] == ["a", "b", "atol"]
    assert get_type_hints(adapterctl.diff)["return"].__name__ == "DiffReport"
    with pytest.raises(TypeError, match="colour"):
        adapterctl.diff("a", "b", colour=True)


def test_every_json_field_and_flag_is_described():
    rows = [line for line in generate_files()["docs/reference.md"].splitlines() if line.startswith("| `")]
    assert any(row.startswith("| `bytes_written`") for row in rows)
    assert [row for row in rows if not row.endswith(". |")] == []
