"""Disassemble a file into Python values, mutate them, and reassemble the file with valid checksums."""

import copy
import hashlib
import io
import json
import zlib
from collections import UserList

import h5py
import msgpack
import numpy as np

from bpformat import CorruptFileError, container
from bpformat.container import Section, Snapshot
from bpformat.container.serialization import pack_manifest
from bpformat.container.superblock import Commit

_INTEGERS = (0, 1, -1, 2, 3, 64, 65, 255, 65_537, (1 << 31) - 1, 1 << 31, 1 << 40, 1 << 62, (1 << 64) - 1, -(1 << 63))
_OTHER_VALUES = (None, True, 0.5, float("nan"), float("inf"), "", "x", b"", b"\xff" * 8, [], [[]], [0], {}, {"x": 0})
_TYPE_NAMES = ("text", "bool", "int8", "uint64", "float32", "date", "time", "timestamp", "duration", "interval", "ns")
_DTYPE_KINDS = ("category", "ordered", "arrow", "nullable", "object")
_SOURCE_TYPES = (
    *("null", "binary", "string_view", "fixed_size_binary[3]", "halffloat", "double", "date64[ms]", "time32[s]"),
    *("decimal32(1, 0)", "decimal128(38, 37)", "decimal256(76, -9)", "timestamp[s, tz=x]", "month_day_nano_interval"),
    *(f"dictionary<values={name}, indices=int8, ordered=1>" for name in ("null", "string", "halffloat")),
)
_TASKS_AND_LAYOUTS = ("regression", "classification", "mapped", "archive")
_ALL_VALUES = (*_INTEGERS, *_OTHER_VALUES, *_TYPE_NAMES, *_DTYPE_KINDS, *_SOURCE_TYPES, *_TASKS_AND_LAYOUTS)


class RawSection(UserList):
    """A section whose only item is its bytes."""


class PackedRecord(UserList):
    """A packed record whose only item is its value."""


def disassemble_file(path):
    """Return a file's components, and a function that assembles components into the bytes of a file."""
    data = path.read_bytes()
    if data.startswith(container.MAGIC):
        return _disassemble_container(path)
    return _disassemble_hdf5(path) if data.startswith(b"\x89HDF") else _disassemble_ptree(data)


def apply_mutations(components, fuzz_input):
    """Return a copy of `components` with one mutation per six bytes of `fuzz_input`.

    Two bytes select the location, one selects the operation, and three are its operands.
    """
    components = copy.deepcopy(components)
    for start in range(0, len(fuzz_input) - 5, 6):
        location_index, operation = int.from_bytes(fuzz_input[start : start + 2]), fuzz_input[start + 2] % 8
        index_operand, byte_operand = int.from_bytes(fuzz_input[start + 3 : start + 5]), fuzz_input[start + 5]
        if locations := list(_iter_locations(components)):
            parent, key = locations[location_index % len(locations)]
            _mutate_item(parent, key, operation, index_operand, byte_operand, locations)
    return components


def _iter_locations(value):
    """Yield a (parent, key) pair for every nested item."""
    if isinstance(value, dict | list | UserList):
        for key in value if isinstance(value, dict) else range(len(value)):
            # Byte strings have many possible mutations, so they are selected more often.
            yield from [(value, key)] * (4 if isinstance(value[key], bytes) else 1)
            yield from _iter_locations(value[key])


def _mutate_bytes(data, operation, offset, byte):
    """Flip a bit or replace a byte (operations 0 to 4), or replace it with 0, 4 or 8 zeros. Operation 7 truncates."""
    if operation < 5:
        replacement = bytes([byte if operation % 2 else data[offset] ^ 1 << byte % 8])
    else:
        replacement = bytes(byte % 3 * 4)
    return data[:offset] + replacement + (data[offset + 1 :] if operation < 7 else b"")


def _mutate_item(parent, key, operation, index, byte, locations):
    value = parent[key]
    other_parent, other_key = locations[index % len(locations)]
    if isinstance(value, bytes) and value and (operation < 6 or isinstance(parent, RawSection)):
        parent[key] = _mutate_bytes(value, operation, index % len(value), byte)
    elif isinstance(parent, UserList):
        return
    elif operation == 0:
        del parent[key]
    elif operation == 1 and not isinstance(other_parent, UserList):
        parent[key], other_parent[other_key] = copy.deepcopy((other_parent[other_key], value))
    elif operation == 2 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(value))
    elif operation < 5 and type(value) is int:
        parent[key] = min(max(value + byte % 5 - 2, -(1 << 63)), (1 << 64) - 1)
    elif operation < 5 and isinstance(value, RawSection):
        sections = [owner[name] for owner, name in locations if isinstance(owner[name], RawSection)][:byte]
        parent[key] = copy.deepcopy(sections[-1] if sections else value)
    else:
        candidates = _INTEGERS if type(value) is int and operation < 7 else _ALL_VALUES
        parent[key] = copy.deepcopy(candidates[byte % len(candidates)])


def _map_leaves(value, convert):
    if isinstance(value, dict):
        return {key: _map_leaves(item, convert) for key, item in value.items()}
    return [_map_leaves(item, convert) for item in value] if isinstance(value, list) else convert(value)


def _unwrap_sections(value):
    return _map_leaves(value[0], _unwrap_sections) if isinstance(value, UserList) else value


def _disassemble_container(path):
    snapshot = Snapshot(path)
    kind, flags = snapshot.superblock.kind, snapshot.superblock.commit.reader_flags

    def load_section(value):
        if not isinstance(value, Section):
            return value
        try:
            return PackedRecord([container.unpack_record(snapshot.read(value))])
        except CorruptFileError:
            return RawSection([snapshot.read(value).tobytes()])

    def assemble(components, packed_manifest=None):
        body = bytearray()

        def append_section(value):
            if not isinstance(value, UserList):
                return value
            data = value[0] if isinstance(value, RawSection) else container.pack_record(_unwrap_sections(value))
            body.extend(bytes(-(kind.body_start + len(body)) % kind.alignment) + data)
            return Section(kind.body_start + len(body) - len(data), len(data), 30, zlib.crc32(data))

        manifest = packed_manifest or pack_manifest(_map_leaves(components, append_section))
        body += manifest
        commit = Commit(1, kind.body_start + len(body), len(manifest), zlib.crc32(manifest), zlib.crc32(body), flags)
        return kind.pack_superblock([kind.pack_commit(commit)] * len(kind.record_offsets)) + body

    return _map_leaves(snapshot.manifest, load_section), assemble


def _disassemble_ptree(data):
    def pack_value(value):
        return container.pack_record(_unwrap_sections(value)) if isinstance(value, PackedRecord) else value

    def assemble(components):
        checksummed_bytes = msgpack.packb(_map_leaves(components, pack_value) | {"crc32": bytes(4)})[:-4]
        return checksummed_bytes + zlib.crc32(checksummed_bytes).to_bytes(4, "little")

    document = msgpack.unpackb(data)
    del document["crc32"]
    return document | {"body": PackedRecord([container.unpack_record(document["body"])])}, assemble


def _disassemble_hdf5(path):
    with h5py.File(path) as file:
        manifest = json.loads(file["manifest"][0])
        arrays = {name: file[name][:] for name in manifest.pop("arrays")}
        attributes = dict(file.attrs)
    schema = json.loads(arrays.pop("schema")[0])

    def encode_json(value):
        return np.array([json.dumps(value, default=repr).encode()])

    def assemble(components):
        datasets, records, stream = {"schema": encode_json(components.get("schema"))}, {}, io.BytesIO()
        for name, array in arrays.items():
            if isinstance(section := components.get(f"/{name}"), RawSection):
                row = np.zeros((1, *array.shape[1:]), array.dtype)
                row_count = len(section[0]) // row.nbytes
                values = np.frombuffer(section[0], array.dtype, row_count * row.size)
                datasets[name] = values.reshape(row_count, *array.shape[1:])
        with h5py.File(stream, "w", libver="v110") as file:
            for name, array in datasets.items():
                file[name] = array
                record = {"type": array.dtype.str, "shape": array.shape, "block": max(1, len(array))}
                records[name] = record | {"checksums": [zlib.crc32(array)] if len(array) else []}
            document = encode_json(
                {key: components[key] for key in manifest if key in components} | {"arrays": records}
            )
            file["manifest"] = document
            file.attrs.update(attributes | {"checksum": np.bytes_(hashlib.sha256(document).hexdigest())})
        return stream.getvalue()

    sections = {f"/{name}": RawSection([array.tobytes()]) for name, array in arrays.items()}
    return manifest | {"schema": schema} | sections, assemble
