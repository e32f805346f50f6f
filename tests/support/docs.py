"""Runs a manual page's examples, so that they stay true."""

import contextlib
import io
import re
import shlex
from pathlib import Path

from adapterctl.cli.main import run

ROOT = Path(__file__).parents[2]


def run_examples(page, folder):
    """In `folder`, runs each `python` block and `adapterctl` line of an `sh` block. Returns their count.

    A line that ends in `# exit N` must exit so. Examples that cannot run in a test go in `console` blocks.
    """
    count, names = 0, {}
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    with contextlib.chdir(folder):
        for language, text in blocks:
            if language == "python":
                exec(text, names)
                count += 1
                continue
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("adapterctl "):
                    expected = re.search(r"# exit (\d+)", line)
                    assert run(shlex.split(line, comments=True)[1:]) == (
                        int(expected[1]) if expected else 0
                    ), line
                    count += 1
    return count


def run_guide(name, folder):
    """In `folder`, runs each `$ adapterctl` line of a guide, and looks for the output that the guide shows.

    A guide may leave lines out. Numbers and a model's answers differ between processors, so they are masked.
    """
    page, unseen = (ROOT / f"docs/guides/{name}.md").read_text(), []
    examples = re.findall(r"^\$ adapterctl (.*)\n((?:(?!\$ |```).*\n)*)", page, re.M)
    for line, shown in examples:
        printed = io.StringIO()
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
        ):
            status = run(shlex.split(line, comments=True))
        print(f"$ adapterctl {line}\n{printed.getvalue()}")
        assert status == int(line.partition("# exit ")[2] or 0), line
        unseen += list_unseen(shown, printed.getvalue())
    assert examples and not unseen


def list_unseen(shown, printed):
    def mask(text):
        return [" ".join(re.sub(r"\d[\d.,e-]*|> .*", "#", line).split()) for line in text.splitlines()]

    real = iter(mask(printed))
    return [line for line in mask(shown) if line not in ("", "…") and line not in real]
