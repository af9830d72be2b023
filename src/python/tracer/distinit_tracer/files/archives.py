"""Lists the members of a zip archive, the container of .pt and .npz files."""

import functools
import struct
import zipfile
from typing import IO

from distinit_tracer.files.values import Blob

MAGIC = b"PK\x03\x04"
_END_MAGIC = b"PK\x05\x06"
_END_RECORD_BYTES = 22
# A member's header ends with the lengths of the name and of the extra field that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")
# This flag says that a checksum and two sizes follow the member's data.
_HAS_DESCRIPTOR = 0x8
_MOST_DESCRIPTOR_BYTES = 24


def members_of(file: IO[bytes]) -> dict[str, Blob]:
    """Raises if the file holds anything else, such as a second archive that zipfile would skip."""
    whole, archive = Blob.of_file(file), zipfile.ZipFile(file)
    open_member = functools.lru_cache(maxsize=1)(archive.open)

    def read_compressed(name: str, offset: int, count: int) -> bytes:
        stream = open_member(name)
        stream.seek(offset)
        return stream.read(count)

    members: dict[str, Blob] = {}
    end = allowed_gap = 0
    for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
        name, start = member.filename, member.header_offset
        if name in members or not 0 <= start - end <= allowed_gap:
            raise ValueError("it holds more than one archive's members")
        lengths = _MEMBER_HEADER.unpack(whole.part(start, _MEMBER_HEADER.size).read())
        start += _MEMBER_HEADER.size + sum(lengths)
        end = start + member.compress_size
        allowed_gap = _MOST_DESCRIPTOR_BYTES if member.flag_bits & _HAS_DESCRIPTOR else 0
        if member.compress_type == zipfile.ZIP_STORED:
            members[name] = whole.part(start, member.compress_size)
        else:
            members[name] = Blob(member.file_size, functools.partial(read_compressed, name))
    last_record = whole.part(whole.size - _END_RECORD_BYTES).read()
    if not 0 <= archive.start_dir - end <= allowed_gap or not last_record.startswith(_END_MAGIC):
        raise ValueError("other bytes follow the archive's members")
    return members
