"""Selection of the exactly stored columns by name."""

from dataclasses import replace

from bpformat._utils.validation import to_list
from bpformat.core.metadata import DatasetMetadata
from bpformat.errors import InputError
from bpformat.typing import ColumnNames, Lossless


def select_exact_columns(metadata: DatasetMetadata, lossless: Lossless) -> tuple[DatasetMetadata, list[int]]:
    """Return the metadata that retains only some lossless columns, and the positions of its fields in `metadata`."""
    positions = list(range(len(metadata.fields)))
    if lossless is True:
        select_positions(metadata, metadata.model.schema.names)
        return metadata, positions
    retained = set(select_positions(metadata, lossless) if lossless is not False and to_list(lossless) else ())
    removed = set(metadata.lossless_columns) - retained
    positions = [position for position in positions if position not in removed]
    fields = (
        metadata.fields[position] if position in retained else replace(metadata.fields[position], source_type="")
        for position in positions
    )
    return replace(metadata.replace_fields(fields), lossless=metadata.lossless - len(removed)), positions


def select_positions(metadata: DatasetMetadata, columns: ColumnNames | None) -> list[int]:
    """Return the positions in `metadata.fields` of the named columns, or of all source columns in their order."""
    stored = {str(field.name): position for position, field in enumerate(metadata.fields) if position or metadata.id}
    if columns is None:
        source_order = [str(column.name) for column in metadata.columns]
        names = [name for name in dict.fromkeys([*source_order, *stored]) if name in stored]
        if not names:
            raise InputError("The file stores no column exactly; use decode, or compress the table with lossless=True.")
    elif not (names := list(dict.fromkeys(map(str, to_list(columns))))):
        raise InputError("columns is empty; name at least one.")
    for name in names:
        if name in stored:
            continue
        if name in map(str, metadata.model.schema.names):
            raise InputError(
                f"Feature {name!r} is not stored exactly; use decode for an approximation, "
                "or compress the table with lossless=True."
            )
        raise InputError(f"The file has no column {name!r}; it stores {', '.join(map(repr, list(stored)[:20]))}.")
    return [stored[name] for name in names]
