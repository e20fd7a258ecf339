"""Reading containers that are corrupt or have a newer version."""

import struct
import zlib

import msgpack
import pytest

from bpformat._utils import limits
from bpformat.container import MAGIC, Snapshot, begin_transaction, pack_record, unpack_record, writer
from bpformat.errors import CorruptFileError, UnsupportedVersionError
from tests.container.samples import append_payload, read_payloads, read_verified, write_file

READ_ERRORS = (CorruptFileError, UnsupportedVersionError)
PAYLOADS = [b"short", b"", bytes(range(150))]


@pytest.fixture(params=["fixed", "growable"])
def small_file(request, tmp_path, monkeypatch):
    """A file with every feature: an empty section, a checksum table and unreferenced bytes."""
    monkeypatch.setattr(writer, "BLOCK_BITS", 6)
    if request.param == "fixed":
        return write_file(tmp_path / "f", *PAYLOADS, growable=False)
    path = write_file(tmp_path / "f", b"dropped")
    with begin_transaction(path) as transaction:
        transaction.commit({"payloads": [transaction.add_section(payload) for payload in PAYLOADS]})
    return path


def pack_bytes(serialized, size=None):
    return struct.pack("<I", len(serialized) if size is None else size) + zlib.compress(serialized, wbits=-15)


def write_from_spec(
    path, body, manifest, *, record_count=1, version=1, reader_flags=0, writer_flags=0, manifest_length=None
):
    """Write a file with valid checksums, independently of `bpformat.container`."""
    preamble = b"\x89BPF\r\n\x1a\n" + struct.pack("<HH", version, record_count)
    body += manifest
    length = (52 if record_count == 1 else 4136) + len(body)
    checksums = zlib.crc32(manifest), zlib.crc32(body)
    record = struct.pack("<QQ5I", 1, length, manifest_length or len(manifest), *checksums, reader_flags, writer_flags)
    record += struct.pack("<I", zlib.crc32(preamble + record))
    path.write_bytes(
        (preamble + record if record_count == 1 else (preamble + record).ljust(4096, b"\0") + record) + body
    )
    return path


def build_manifest(*sections):
    return pack_bytes(msgpack.packb({"payloads": [msgpack.ExtType(1, msgpack.packb(fields)) for fields in sections]}))


def test_written_bytes_match_spec(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BITS", 6)
    data = bytes(range(100))
    table = struct.pack("<II", zlib.crc32(data[:64]), zlib.crc32(data[64:]))
    for record_count, padding, offset in (1, b"", 52), (2, bytes(24), 4160):
        manifest = build_manifest([offset, 100, 6, zlib.crc32(table)])
        expected = write_from_spec(tmp_path / "spec", padding + data + table, manifest, record_count=record_count)
        assert (
            write_file(tmp_path / "f", data, growable=record_count == 2, overwrite=True).read_bytes()
            == expected.read_bytes()
        )


def test_every_truncation_is_rejected_on_open(small_file):
    with small_file.open("r+b") as file:
        for size in reversed(range(small_file.stat().st_size)):
            file.truncate(size)
            with pytest.raises(CorruptFileError, match="truncated" if size else "empty") as error:
                Snapshot(small_file)
            assert str(small_file) in str(error.value)


def test_every_modified_byte_is_rejected_or_ignored_and_fails_verification(small_file):
    original = small_file.read_bytes()
    with small_file.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(original):
            is_padding = len(original) > 4096 and 52 <= offset < 4096
            for mask in [1 << offset % 8] if is_padding else [*(1 << bit for bit in range(8)), 255]:
                file.seek(offset)
                file.write(bytes([byte ^ mask]))
                with pytest.raises(READ_ERRORS), Snapshot(small_file) as snapshot:
                    assert read_payloads(snapshot) == PAYLOADS
                    snapshot.verify()
            file.seek(offset)
            file.write(bytes([byte]))
    assert read_verified(small_file)[1] == PAYLOADS


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("offset", [12, 4096])
def test_one_corrupt_commit_record_loses_no_commit_and_is_repaired(tmp_path, offset):
    path = write_file(tmp_path / "f", b"one")
    append_payload(path, b"two")
    flip_bit(path, offset)
    assert read_payloads(Snapshot(path)) == [b"one", b"two"]
    append_payload(path, b"three")
    assert read_verified(path) == (3, [b"one", b"two", b"three"])


def test_corrupt_manifest_raises_instead_of_falling_back_to_previous_commit(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    older_record = path.read_bytes()[4096:4136]
    append_payload(path, b"two")
    data = path.read_bytes()
    path.write_bytes(data[:4096] + older_record + data[4136:])
    flip_bit(path, -1)
    with pytest.raises(CorruptFileError, match="manifest checksum mismatch"):
        Snapshot(path)


@pytest.mark.parametrize("offset", [0, 5_000_000, 9_000_000 - 1, 9_000_000 + 35])
def test_large_section_is_verified_on_first_read(tmp_path, offset):
    path = write_file(tmp_path / "f", b"small", bytes(9_000_000))
    flip_bit(path, Snapshot(path).manifest["payloads"][1].offset + offset)
    snapshot = Snapshot(path, threads=2)
    small, large = snapshot.manifest["payloads"]
    assert snapshot.read(small).tobytes() == b"small"
    for _ in range(2):
        with pytest.raises(CorruptFileError, match="9000000 bytes"):
            snapshot.read(large)


def test_read_verifies_once_and_verify_repeats(tmp_path):
    path = write_file(tmp_path / "f", b"a")
    snapshot = Snapshot(path)
    assert read_payloads(snapshot) == [b"a"]
    with path.open("r+b") as file:
        file.seek(snapshot.list_sections()[0].offset)
        file.write(b"b")
    assert read_payloads(snapshot) == [b"b"]
    with pytest.raises(CorruptFileError):
        snapshot.verify()


def test_append_does_not_mask_earlier_corruption(tmp_path):
    path = write_file(tmp_path / "f", b"one")
    flip_bit(path, 4140)
    append_payload(path, b"two")
    with pytest.raises(CorruptFileError, match="between sections"):
        read_verified(path)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"a,b\n1,2\n", "not a .bitpaths file"),
        (MAGIC.replace(b"\r\n", b"\n") + bytes(99), "not a .bitpaths file"),
        (MAGIC + b"\0\0\1\0" + bytes(99), "version 0"),
        (MAGIC + b"\1\0\3\0" + bytes(99), "3 commit records"),
        (MAGIC + b"\1\0\2\0" + bytes(9999), "no commit record"),
    ],
)
def test_other_formats_are_rejected_with_reason(tmp_path, data, reason):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(CorruptFileError, match=reason):
        Snapshot(tmp_path / "f")


def test_fixed_file_rejects_trailing_data(tmp_path):
    path = write_file(tmp_path / "f", growable=False)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(CorruptFileError, match="trailing data"):
        Snapshot(path)


@pytest.mark.parametrize("header_fields", [{"version": 2}, {"reader_flags": 4}])
def test_newer_file_error_advises_upgrade(tmp_path, header_fields):
    with pytest.raises(UnsupportedVersionError, match="upgrade"):
        Snapshot(write_from_spec(tmp_path / "f", b"", build_manifest(), **header_fields))


def test_unknown_writer_flag_allows_reading_only(tmp_path):
    path = write_from_spec(tmp_path / "f", b"", build_manifest(), record_count=2, writer_flags=1)
    assert read_verified(path) == (1, [])
    with pytest.raises(UnsupportedVersionError, match="upgrade"):
        append_payload(path, b"x")


@pytest.mark.parametrize(
    "manifest",
    [
        build_manifest([51, 1, 20, 0]),
        build_manifest([52, 101, 20, 0]),
        build_manifest([52, 100, 6, 0]),
        build_manifest([2**64 - 1, 2**64 - 1, 20, 0]),
        build_manifest([52, 10, 20, 0], [61, 10, 20, 0]),
        build_manifest([52, -1, 20, 0]),
        build_manifest([52, 1.0, 20, 0]),
        build_manifest([52, 1, 0, 0]),
        build_manifest([52, 1, 2**60, 0]),
        build_manifest([52, 1, 20]),
        build_manifest(7),
        pack_bytes(msgpack.packb([])),
        pack_bytes(msgpack.packb({"a": msgpack.ExtType(2, b"")})),
        b"",
    ],
    ids=lambda manifest: "",
)
def test_invalid_manifest_with_valid_checksums_is_rejected(tmp_path, manifest):
    with pytest.raises(CorruptFileError, match="is corrupt"):
        Snapshot(write_from_spec(tmp_path / "f", bytes(100), manifest))


def test_manifest_must_not_overlap_superblock_or_exceed_limit(tmp_path):
    with pytest.raises(CorruptFileError, match="cannot end"):
        Snapshot(write_from_spec(tmp_path / "f", b"", build_manifest(), manifest_length=2**32 - 1))
    with pytest.raises(CorruptFileError, match="exceeds the limit"):
        Snapshot(write_from_spec(tmp_path / "f", b"", pack_bytes(b"\x80", limits.MAX_MANIFEST_BYTES + 1)))


def test_every_modified_manifest_with_valid_checksums_is_read_or_rejected(tmp_path):
    serialized = zlib.decompress(build_manifest([52, 3, 20, zlib.crc32(b"abc")])[4:], -15)
    outcomes = set()
    for offset in range(len(serialized)):
        for byte in range(0, 256, 3):
            path = write_from_spec(
                tmp_path / "f", b"abc", pack_bytes(serialized[:offset] + bytes([byte]) + serialized[offset + 1 :])
            )
            try:
                with Snapshot(path) as snapshot:
                    outcomes.update(snapshot.read(section).tobytes() for section in snapshot.list_sections())
            except CorruptFileError:
                outcomes.add("rejected")
            path.unlink()
    assert outcomes == {b"abc", "rejected"}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pack_record("text")[:-1],
        pack_record("text") + b"\0",
        pack_bytes(b"\xc0", limits.MAX_UNPACKED_BYTES + 1),
        pack_bytes(bytes(1_000_000), 0),
        pack_bytes(b"\xc0", 2),
        pack_bytes(b"\xc0\xc0"),
        pack_bytes(b"\xc1"),
        pack_bytes(b"\xa1\xff"),
        pack_bytes(b"\x81\x90\xc0"),
        pack_bytes(b"\x91" * 100_000 + b"\xc0"),
        pack_bytes(b"\xdd\x00\x40\x00\x00" * 1000 + bytes(1 << 22)),
        build_manifest([52, 1, 20, 0]),
    ],
    ids=lambda data: "",
)
def test_malformed_record_is_rejected(data):
    with pytest.raises(CorruptFileError):
        unpack_record(data)
