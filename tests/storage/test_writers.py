"""Writes past the page cache leave the same file as plain ones, also where the system refuses them."""

import errno
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapterctl.storage.files import LocalFile
from adapterctl.storage.local import DirectWriter

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="Only Linux uses this writer.")

SIZE = 24 << 20


def refuse(*_):
    raise OSError(errno.EINVAL, "refused")


def write_one_page(descriptor, data, offset, pwrite=os.pwrite):
    return pwrite(descriptor, data[:4096], offset)


@pytest.mark.parametrize("pwrite", [os.pwrite, refuse, write_one_page])
def test_writers_that_meet_inside_pages_lose_no_byte(pwrite, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "pwrite", pwrite)
    draws = random.Random(0)
    data = draws.randbytes(SIZE)
    (tmp_path / "source").write_bytes(data)
    source, ranges = LocalFile(tmp_path / "source"), []
    for name in "ab":
        with (tmp_path / name).open("wb") as file:
            file.truncate(SIZE)
        cuts = [0, 1, 4095, 4096, 2 << 20, 7 << 20, *draws.sample(range(7 << 20, SIZE), 30), SIZE]
        ranges += [(name, range(*pair)) for pair in itertools.pairwise(sorted(cuts))]
    shares = [[], [], []]
    for entry in ranges:
        draws.choice(shares).append(entry)

    def work(share):
        writer = DirectWriter(tmp_path)
        for number, (name, span) in enumerate(share):
            if number % 3 == 0:
                writer.copy(name, span.start, source, span, memoryview(bytearray(1 << 16)))
            else:
                for start in span[::300_001]:
                    writer.write(name, start, data[start : min(start + 300_001, span.stop)])
        writer.close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, shares))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == data


def test_a_write_that_fails_both_ways_is_an_error(tmp_path):
    writer = DirectWriter(tmp_path)
    writer.write("missing", 0, bytes(1 << 20))
    with pytest.raises(FileNotFoundError):
        writer.close()
