"""The wheel as a file: its platform tag, its RECORD, and a zip that is the same each time."""

from __future__ import annotations

import base64
import hashlib
import re
import struct
from collections.abc import Iterable, Mapping

import deflate

from generator.compile import elf

# No Python from 3.10 on runs with an older glibc.
_OLDEST_GLIBC_MINOR = 17
# libdeflate's first near-optimal level: 10% less than zlib's default. 12 saves 0.6% more in thrice the time.
_LEVEL = 10
_DEFLATED, _UTF8_NAMES, _ZIP_VERSION, _MADE_ON_UNIX = 8, 1 << 11, 20, 3 << 8
_FIRST_DAY_OF_1980 = 1 << 5 | 1
_READABLE_FILE = 0o100644 << 16


def platform_tag(native: str, modules: Iterable[bytes]) -> str:
    """The oldest manylinux that loads these modules. With another C library, the native tag stays."""
    versions = {version for module in modules for version in elf.needed_versions(module)}
    numbered = [re.fullmatch(r"GLIBC_2\.(\d+)[.\d]*", version) for version in versions]
    if not numbered or not all(numbered):
        return native
    minor = max(_OLDEST_GLIBC_MINOR, *(int(found[1]) for found in numbered if found))
    return native.replace("linux", f"manylinux_2_{minor}", 1)


def pack(contents: Mapping[str, bytes], dist_info: str) -> bytes:
    """The metadata goes last, as the format recommends, with a RECORD of these contents."""
    record = f"{dist_info}/RECORD"
    names = sorted(contents.keys() - {record}, key=lambda name: (name.startswith(dist_info), name))
    files = {name: contents[name] for name in names}
    lines = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    return _zip({**files, record: "".join([*lines, f"{record},,\n"]).encode()})


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _zip(files: Mapping[str, bytes]) -> bytes:
    """zipfile takes no stream that another library has deflated."""
    body, directory = bytearray(), bytearray()
    for path, data in files.items():
        name, packed = path.encode(), deflate.deflate_compress(data, _LEVEL)
        entry = struct.pack("<5H", _ZIP_VERSION, _UTF8_NAMES, _DEFLATED, 0, _FIRST_DAY_OF_1980)
        entry += struct.pack("<3I2H", deflate.crc32(data), len(packed), len(data), len(name), 0)
        directory += b"PK\1\2" + struct.pack("<H", _MADE_ON_UNIX | _ZIP_VERSION) + entry
        directory += struct.pack("<3H2I", 0, 0, 0, _READABLE_FILE, len(body)) + name
        body += b"PK\3\4" + entry + name + packed
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, len(files), len(files), len(directory), len(body), 0)
    return bytes(body + directory + end)
