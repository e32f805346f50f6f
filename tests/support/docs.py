"""Runs a manual page's examples, so that they stay true."""

import contextlib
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
