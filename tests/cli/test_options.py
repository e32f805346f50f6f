"""One declaration gives a flag, a keyword and a line of the reference."""

import dataclasses
import inspect
import pydoc
from typing import Annotated, get_type_hints

import pytest

import adapterctl
from adapterctl.commands.command import command
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.commands.options import Flag
from adapterctl.commands.report import Report, WriteReport
from docs.generate import generate_files


def test_a_new_field_is_a_new_flag_and_keyword(cli, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wider(MergeOptions):
        shade: Annotated[str, Flag("Use this shade.", choices=("light", "dark"))] = "light"

    @command(Wider)
    def merge(options: Wider) -> Report:
        return Report(notes=[options.shade, *options.adapters])

    monkeypatch.setattr("adapterctl.commands.merge.options.MergeOptions", Wider)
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


def test_a_report_takes_in_what_steps_return():
    first = WriteReport(output="out", notes=["a"], left_out_files={"x": "why"})
    joined = first.including(Report(notes=["b"]), WriteReport(bytes_written=7, left_out_files={"y": "why"}))
    assert (joined.output, joined.bytes_written, joined.notes) == ("out", 7, ["a", "b"])
    assert list(joined.left_out_files) == ["x", "y"] and first.notes == ["a"]


def test_every_json_field_and_flag_is_described():
    rows = [line for line in generate_files()["docs/reference.md"].splitlines() if line.startswith("| `")]
    assert any(row.startswith("| `bytes_written`") for row in rows)
    assert [row for row in rows if not row.endswith(". |")] == []
