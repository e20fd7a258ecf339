"""Byte-level edits of a container."""

import struct
import zlib

import msgpack

from spec.reference_reader.container import COMMIT_RECORD, Container, Section


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def pack_record(value):
    def encode_section(section):
        return msgpack.ExtType(1, msgpack.packb(list(section)))

    data = msgpack.packb(value, default=encode_section, strict_types=True)
    return struct.pack("<I", len(data)) + zlib.compress(data, wbits=-15)


def append_section(data, payload, block_bits):
    """Return `data` followed by `payload` and its checksum table, and the reference to that section."""
    blocks = [payload[start : start + 2**block_bits] for start in range(0, len(payload), 2**block_bits)]
    table = b"".join(struct.pack("<I", zlib.crc32(block)) for block in blocks) if len(blocks) > 1 else b""
    return data + payload + table, Section(len(data), len(payload), block_bits, zlib.crc32(table or payload))


def set_nested_value(root, dotted_path, value):
    *parent_keys, last_key = (int(key) if key.isdigit() else key for key in dotted_path.split("."))
    parent = root
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = value


def edit_container(data, changes=(), version=1, block_bits=20, **commit_fields):
    """Return a container with valid checksums in which `changes` are applied to the manifest.

    `changes` maps dotted paths to new values. A `bytes` value is stored as a new section.
    """
    container = Container(data)
    commit = container.find_current_commit()
    data = data[:8] + struct.pack("<H", version) + data[10 : -commit.manifest_length]
    for dotted_path, value in dict(changes).items():
        if isinstance(value, bytes):
            padding = bytes(-len(data) % 64 if container.is_growable else 0)
            data, value = append_section(data + padding, value, block_bits)
        set_nested_value(container.manifest, dotted_path, value)
    manifest = pack_record(container.manifest)
    data = bytearray(data + manifest)
    commit = commit._replace(
        length=len(data),
        manifest_length=len(manifest),
        manifest_checksum=zlib.crc32(manifest),
        body_checksum=zlib.crc32(data[container.body_start :]),
        **commit_fields,
    )
    fields = COMMIT_RECORD.pack(*commit)[:36]
    for offset in container.record_offsets:
        data[offset : offset + COMMIT_RECORD.size] = fields + struct.pack("<I", zlib.crc32(data[:12] + fields))
    return bytes(data)
