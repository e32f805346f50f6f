"""The members of the zip archive that `torch.save` writes, checked against their CRC-32 as they are read."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib

from adapterctl.errors import Code, InputError
from adapterctl.storage.files import FileStream, InputFile

ZIP_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")

_CHUNK_BYTES = 1 << 20
_PADDING_BYTES = 1 << 16


class ZipMember(InputFile):
    """Reads that come in order add to the checksum, so a tensor that is streamed is read only once.

    The rest is read for the checksum's sake once little is left, as with ZeRO's padding, or once much has
    been read out of order. A look at a small part of a large member thus stays cheap, and is not checked.
    """

    is_checked_in_order = True

    def __init__(self, file: InputFile, archive_start: int, info: zipfile.ZipInfo) -> None:
        header = archive_start + info.header_offset
        magic, name, extra = LOCAL_HEADER.unpack(
            file.read(header, LOCAL_HEADER.size).ljust(LOCAL_HEADER.size)
        )
        self.label, self._file, self._info = file.label, file, info
        self._start = header + LOCAL_HEADER.size + name + extra
        if magic != ZIP_MAGIC or self._start + self.size > file.size:
            raise InputError(f"{file.label} is damaged", code=Code.BAD_PICKLE, hint="Get the file again.")
        self._checksum = self._summed = self._read_ahead = 0
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._info.file_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._file.read_into(buffer, self._start + offset)
        if not has_checksum(self._info):
            return
        with self._lock:
            if offset <= self._summed:
                self._add(buffer[self._summed - offset :])
            else:
                self._read_ahead += len(buffer)
            much = self.size // 16
            if self._read_ahead > much or self.size - self._summed <= max(much, _PADDING_BYTES):
                self.verify()

    def verify(self) -> None:
        while self._summed < self.size:
            self._add(
                self._file.read(self._start + self._summed, min(_CHUNK_BYTES, self.size - self._summed))
            )
        if self._checksum != self._info.CRC:
            raise InputError(
                f"{self.label} is damaged: the data of {self._info.filename} does not match its checksum",
                code=Code.BAD_CHECKSUM,
                hint="It has changed since torch.save wrote it. Copy or download the file again.",
            )

    def _add(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._summed += len(data)


def has_checksum(info: zipfile.ZipInfo) -> bool:
    """`torch.serialization.set_crc32_options(False)` writes zeros in their place."""
    return bool(info.CRC)


def verify_archive(file: InputFile) -> None:
    """For a torch file that is copied as it is. Any other file passes."""
    if file.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return
    try:
        with zipfile.ZipFile(FileStream(file)) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        return  # No loader opens it, so nobody is misled.
    is_torch_file = any(info.filename.endswith("/data.pkl") for info in members)
    for info in members if is_torch_file else ():
        if info.compress_type == zipfile.ZIP_STORED and has_checksum(info):
            ZipMember(file, 0, info).verify()
