"""archive.md, section 1: the rows of the archive layout, chunk by chunk."""

from collections.abc import Iterator
from types import SimpleNamespace

from ..container import Container
from ..dataset import Model, Row
from ..errors import check_rule
from ..values import is_unique
from .codes import CodeReader, compute_hints
from .columns import list_consecutive_ids, read_columns
from .extended import is_extended, read_extended_rows
from .forest import read_forest

__all__ = ["CodeReader", "compute_hints", "read_columns", "read_forest", "read_rows"]


def read_rows(container: Container, description: SimpleNamespace, model: Model) -> Iterator[Row]:
    if is_extended(description) or any("rows" in chunk for chunk in container.manifest["chunks"]):
        yield from read_extended_rows(container, description, model)
        return
    chunks, code_reader = container.manifest["chunks"], CodeReader(model.forest)
    types = {
        "ids": [description.id.type if description.id else "int64"],
        "labels": [field.type for field in description.targets],
        "kept": [field.type for field in description.kept],
    }
    expected_keys = {"codes", *filter(types.get, types)}
    field_count = sum(map(len, types.values()))
    rows_per_chunk = max(1024, min(65536, 2**28 // (description.trees * description.depth), 2**23 // field_count))
    offsets = range(0, description.rows, rows_per_chunk)
    check_rule(len(chunks) == len(offsets), f"the file has {len(chunks)} chunks, expected {len(offsets)}")
    check_rule(is_unique([chunk["codes"] for chunk in chunks]), "chunks must not share a codes section")
    first_chunk_labels = None
    for chunk, offset in zip(chunks, offsets, strict=True):
        row_count = min(rows_per_chunk, description.rows - offset)
        check_rule(set(chunk) == expected_keys, f"a chunk has the keys {set(chunk)}, expected {expected_keys}")
        if isinstance(chunk["ids"], int):
            ids = list_consecutive_ids(description, chunk["ids"], row_count)
        else:
            [ids] = read_columns(container.read_section(chunk["ids"]), types["ids"], row_count)
        labels, kept = (
            read_columns(container.read_section(chunk[key]), types[key], row_count) if types[key] else []
            for key in ("labels", "kept")
        )
        hints = [0] * row_count
        if labels:
            first_chunk_labels = first_chunk_labels or labels[0]
            hints = compute_hints(labels[0], first_chunk_labels, description.task, types["labels"][0])
        for row, code in enumerate(code_reader.read_chunk(container.read_section(chunk["codes"]), hints)):
            yield Row(code, ids[row], [column[row] for column in labels], [column[row] for column in kept])
