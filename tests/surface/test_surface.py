"""What release 0.1.0 offered must keep working. Additions are free; released.txt only ever grows."""

from pathlib import Path

from adapterctl.errors import Code
from tests.surface.listing import list_surface


def test_nothing_that_was_released_is_gone():
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    present = {*list_surface(), *(f"code {code.value}" for code in Code)}
    assert [line for line in released if line not in present] == []
