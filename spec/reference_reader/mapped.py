"""mapped.md: the rows of the mapped layout. Boxes and id lookups are optional, and are not used."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from .container import Container, unpack_record
from .dataset import Model, Row
from .errors import check_rule
from .forest import Forest, Node
from .values import Field, Value, is_strictly_increasing, is_unique, read_buffers, split_by_offsets, unpack_array

FOREST_ARRAYS = {"column", "test", "missing_right", "cuts", "cut_starts", "members", "set_starts", "node_numbers"}


def read_forest(data: bytes) -> Forest:
    depth, arrays = unpack_record(data)
    check_rule(set(arrays) <= FOREST_ARRAYS, f"unknown forest arrays {set(arrays) - FOREST_ARRAYS}")
    columns, tests = unpack_array(arrays["column"], "int32"), unpack_array(arrays["test"], "int32")
    nodes = [Node(*fields) for fields in zip(columns, tests, arrays["missing_right"], strict=True)]
    thresholds = split_by_offsets(unpack_array(arrays["cuts"], "float64"), unpack_array(arrays["cut_starts"], "int64"))
    sets = split_by_offsets(unpack_array(arrays["members"], "int32"), unpack_array(arrays["set_starts"], "int64"))
    forest = Forest(depth, nodes, thresholds, sets)
    if "node_numbers" in arrays:
        forest.assign_node_numbers(nodes, unpack_array(arrays["node_numbers"], "int32"))
    return forest


def read_rows(container: Container, description: SimpleNamespace, model: Model) -> Iterator[Row]:
    segments, forest, last_id = container.manifest["segments"], model.forest, -1
    check_rule(is_unique([segment["index"]["rows"] for segment in segments]), "segments must not share index.rows")
    for segment in segments:
        row_count = segment["rows"]
        check_rule(1 <= row_count <= 2**24, f"a segment must have 1 to 2^24 rows, got {row_count}")
        codes = read_codes(container, segment, len(forest.roots) * forest.depth)
        if description.id:
            ids = read_column(container, segment["ids"], description.id, row_count)
        else:
            ids = read_automatic_ids(container, segment["ids"], row_count)
            is_valid = is_strictly_increasing([last_id, *ids, description.next_id])
            check_rule(is_valid, "automatic ids must be non-negative, increasing and less than next_id")
            last_id = ids[-1]
        labels = read_columns(container, segment["labels"], description.targets, row_count)
        kept = read_columns(container, segment["kept"], description.kept, row_count)
        for row in sorted(set(range(row_count)) - read_deleted_rows(container, segment)):
            yield Row(codes[row], ids[row], [column[row] for column in labels], [column[row] for column in kept])


def read_deleted_rows(container: Container, segment: dict[str, Any]) -> set[int]:
    row_lists = [unpack_array(container.read_section(section), "uint32") for section in segment.get("deleted", [])]
    check_rule(all(row_lists), "a section of deleted rows must not be empty")
    deleted_rows = {row for rows in row_lists for row in rows if row < segment["rows"]}
    check_rule(len(deleted_rows) == sum(map(len, row_lists)), "deleted rows must be in range and distinct")
    return deleted_rows


def format_bits(data: bytes) -> str:
    return "".join(f"{byte:08b}" for byte in data)


def read_slots(container: Container, index: dict[str, Any], row_count: int) -> list[list[int]]:
    """Return the row indices of each slot."""
    row_indices = unpack_array(container.read_section(index["rows"]), "uint32", row_count)
    start_bits = format_bits(
        bytes(unpack_array(container.read_section(index["firsts"]), "uint8", (row_count + 7) // 8))
    )
    slot_offsets = [offset for offset, bit in enumerate(start_bits[:row_count]) if bit == "1"]
    slots = split_by_offsets(row_indices, [*slot_offsets, row_count])
    check_rule(sorted(row_indices) == list(range(row_count)), "the index must list every row exactly once")
    check_rule(all(map(is_strictly_increasing, slots)), "the rows of a slot must be increasing")
    return slots


def read_codes(container: Container, segment: dict[str, Any], code_bits: int) -> dict[int, str]:
    """Return the code of each row, by row index."""
    slots, code_bytes = read_slots(container, segment["index"], segment["rows"]), (code_bits + 7) // 8
    data, block_size = container.read_section(segment["codes"]), 64 * code_bytes
    expected_size = (len(slots) + 63) // 64 * block_size
    check_rule(len(data) == expected_size, f"the codes have {len(data)} bytes, expected {expected_size}")
    blocks = [data[start : start + block_size] for start in range(0, len(data), block_size)]
    lanes = [format_bits(block[lane::64]) for block in blocks for lane in range(64)]
    codes = lanes[: len(slots)]
    check_rule(set(lanes[len(slots) :]) <= {codes[-1]}, "the lanes past the last slot must repeat it")
    check_rule(not any("1" in code[code_bits:] for code in codes), "padding bits must be zero")
    return {row: code[:code_bits] for code, slot in zip(codes, slots, strict=True) for row in slot}


def read_columns(
    container: Container, records: list[dict[str, Any]], fields: list[Field], row_count: int
) -> list[list[Value]]:
    columns = [read_column(container, record, field, row_count) for record, field in zip(records, fields, strict=True)]
    for record, field, values in zip(records, fields, columns, strict=True):
        for patch in record.get("patches", []):
            rows = unpack_array(container.read_section(patch["rows"]), "uint32")
            is_valid = rows and is_strictly_increasing([*rows, row_count])
            check_rule(is_valid, "patched rows must be increasing and in range")
            for row, value in zip(rows, read_column(container, patch, field, len(rows)), strict=True):
                values[row] = value
    return columns


def read_column(container: Container, record: dict[str, Any], field: Field, row_count: int) -> list[Value]:
    buffers = {name: container.read_section(record[name]) for name in record if name in ("data", "offsets", "missing")}
    value_count = record.get("values", row_count)
    check_rule(1 <= value_count <= row_count, f"a column must have 1 to {row_count} values, got {value_count}")
    values = read_buffers(buffers, record.get("type", field.type), value_count, bool(field.source_type))
    if field.type == "float64":
        values = [None if value is None else float(value) for value in values]
    if "values" not in record:
        return values
    index_type = "uint8" if value_count <= 256 else "uint16" if value_count <= 2**16 else "uint32"
    dictionary_indices = unpack_array(container.read_section(record["picks"]), index_type, row_count)
    check_rule(max(dictionary_indices) < value_count, "a dictionary index is out of range")
    return [values[index] for index in dictionary_indices]


def read_automatic_ids(container: Container, record: dict[str, Any], row_count: int) -> list[int]:
    ids, jumps = [record["first"]], {}
    if "jump_rows" in record:
        jump_rows = unpack_array(container.read_section(record["jump_rows"]), "uint32")
        is_valid = is_strictly_increasing([0, *jump_rows, row_count])
        check_rule(is_valid, f"jump_rows must be strictly increasing, from 1 to {row_count - 1}")
        jumps = dict(zip(jump_rows, unpack_array(container.read_section(record["jump_ids"]), "int64"), strict=True))
    for row in range(1, row_count):
        ids.append(jumps.get(row, ids[-1] + 1))
    return ids
