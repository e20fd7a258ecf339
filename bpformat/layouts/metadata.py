"""Serialization of `DatasetMetadata` to the records that every layout stores."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from bpformat import container
from bpformat.container.superblock import EXTENSIONS_FLAG
from bpformat.core.blend import Blend
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model, arrays_to_bytes
from bpformat.errors import check_integrity, parse_as
from bpformat.forest.layers import Layer
from bpformat.forest.structure import Forest
from bpformat.layouts.column_summaries import list_named_columns, pack_columns, unpack_columns
from bpformat.layouts.description import DEFAULTS, validate_description
from bpformat.tables.field import Field
from bpformat.tables.schema import Schema
from bpformat.typing import Record

# Attributes of `DatasetMetadata` that the description stores unchanged, under the same name.
_VERBATIM_KEYS = (
    "task",
    "next_id",
    "k",
    "metric",
    "weights",
    "class_weight",
    "source_bytes",
    "metadata",
    "tuning",
    "class_counts",
    "lossless",
    "missing_labels",
)

_open_forests = WeakValueDictionary[tuple[object, bytes], Forest]()


def write_metadata(
    writer: container.ContainerWriter, metadata: DatasetMetadata, row_count: int, pack_forest: Callable[[Forest], bytes]
) -> Record:
    """Write the schema and the forests as sections, and return the manifest entries for `metadata`."""
    record = {
        "description": build_description(metadata, row_count),
        "schema": writer.add_section(container.pack_record(metadata.model.schema.to_record())),
        "forest": writer.add_section(pack_forest(metadata.model.forest)),
    }
    layers = [
        {"forest": writer.add_section(pack_forest(layer.forest)), "extras": write_layer_extras(writer, layer)}
        for layer in metadata.model.layers
    ]
    if blend := metadata.blend:
        record["blend"] = write_blend(writer, blend)
    return record | ({"layers": layers} if layers else {})


def read_metadata(
    snapshot: container.Snapshot, unpack_forest: Callable[[np.ndarray], Forest]
) -> tuple[DatasetMetadata, int]:
    """Return the metadata and the live row count that `write_metadata` stored."""
    manifest = snapshot.manifest
    with parse_as("forest"):
        forest = _load_forest(snapshot.read(manifest["forest"]), unpack_forest)
        layers = [
            read_layer(snapshot, _load_forest(snapshot.read(layer["forest"]), unpack_forest), layer["extras"])
            for layer in manifest.get("layers", ())
        ]
    with parse_as("blend"):
        blend_parts = container.unpack_record(snapshot.read(manifest["blend"])) if "blend" in manifest else None
    with parse_as("schema"):
        schema_record = container.unpack_record(snapshot.read(manifest["schema"]))
        return parse_metadata(manifest["description"], schema_record, forest, layers, blend_parts)


def get_reader_flags(metadata: DatasetMetadata) -> int:
    """Return the flags that stop a reader of release 1.0, which would misread this dataset."""
    return EXTENSIONS_FLAG if metadata.is_extended or metadata.blend or metadata.model.schema.matrix_rule else 0


def write_blend(writer: container.ContainerWriter, blend: Blend) -> container.Section:
    return writer.add_section(container.pack_record([blend.to_record(), blend.pack_scores()]))


def write_layer_extras(writer: container.ContainerWriter, layer: Layer) -> container.Section:
    return writer.add_section(container.pack_record(arrays_to_bytes(layer.to_extras())))


def read_layer(snapshot: container.Snapshot, forest: Forest, extras: container.Section) -> Layer:
    return Layer.from_extras(forest, container.unpack_record(snapshot.read(extras)))


def build_description(metadata: DatasetMetadata, row_count: int) -> Record:
    """Build the description of a file with `row_count` live rows. Keys with their default value are omitted."""
    model = metadata.model
    record = {
        "rows": row_count,
        "trees": model.trees,
        "depth": model.depth,
        "features": len(model.schema.features),
        "kind": model.kind,
        "targets": [field.to_record() for field in metadata.targets],
        "id": metadata.id and metadata.id.to_record(),
        "kept": [field.to_record() for field in metadata.kept],
        **{key: getattr(metadata, key) for key in _VERBATIM_KEYS},
        "unsampled_missing": list(metadata.unsampled_missing),
        "predictor": "blend" if metadata.blend else "knn",
        **({"layers": _get_layer_shapes(model.layers)} if model.layers else {}),
    }
    if metadata.columns:
        feature_types = (feature.field.to_record() for feature in model.schema.features)
        record["columns"] = pack_columns(metadata.columns, list_named_columns(record, feature_types))
    return {key: value for key, value in record.items() if key not in DEFAULTS or value != DEFAULTS[key]}


def parse_metadata(
    description_record: object, schema_record: Any, forest: Forest, layers: Sequence[Layer], blend_parts: Any
) -> tuple[DatasetMetadata, int]:
    """Return the metadata and the live row count from the output of `build_description` and `Schema.to_record`.

    `blend_parts` is None, or the results of `Blend.to_record` and `Blend.pack_scores`.
    """
    description = validate_description(description_record)
    with parse_as("schema"):
        model = Model(Schema.from_record(schema_record), forest, description["kind"], tuple(layers))
    shape = model.trees, model.depth, len(model.schema.features)
    expected_shape = description["trees"], description["depth"], description["features"]
    check_integrity(
        shape == expected_shape, f"the forest has (trees, depth, features) = {shape}, expected {expected_shape}"
    )
    check_integrity(
        _get_layer_shapes(layers) == description.get("layers", []), "the layers do not match the description"
    )
    metadata = DatasetMetadata(
        model,
        targets=tuple(map(Field.from_record, description["targets"])),
        id=None if description["id"] is None else Field.from_record(description["id"]),
        kept=tuple(map(Field.from_record, description["kept"])),
        columns=unpack_columns(description, schema_record),
        unsampled_missing=tuple(description["unsampled_missing"]),
        blend=_parse_blend(description, forest, blend_parts),
        **{key: description[key] for key in _VERBATIM_KEYS},
    )
    is_numeric = all(field.is_number or field.type == "bool" for field in metadata.targets)
    check_integrity(metadata.task != "regression" or is_numeric, "a regression target is not numeric")
    return metadata, description["rows"]


def _load_forest(data: np.ndarray, unpack_forest: Callable[[np.ndarray], Forest]) -> Forest:
    """Unpack a forest, unless an open file has an equal one, as every other shard of a dataset does."""
    key = unpack_forest, hashlib.sha256(data.data).digest()
    return _open_forests.get(key) or _open_forests.setdefault(key, unpack_forest(data))


def _parse_blend(description: Record, forest: Forest, parts: Any) -> Blend | None:
    check_integrity((parts is None) == (description["predictor"] == "knn"), "the blend does not match the predictor")
    if parts is None:
        return None
    with parse_as("blend"):
        record, scores = parts
        blend = Blend.from_record(record, scores, len(description["targets"]), int(forest.is_leaf.sum()))
        for field, classes in zip(description["targets"], blend.classes, strict=False):
            class_type = str if field[1] == "text" else int | float
            check_integrity(all(isinstance(value, class_type) for value in classes), "a blend class has the wrong type")
    check_integrity(
        bool(blend.classes) == (description["task"] == "classification"), "the blend does not match the task"
    )
    return blend


def _get_layer_shapes(layers: Sequence[Layer]) -> list[list[int]]:
    return [[layer.forest.tree_count, layer.forest.depth] for layer in layers]
