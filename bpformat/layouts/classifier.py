"""The classifier layout of `spec/stacked.md`: a deep forest with leaf values and no rows."""

from dataclasses import dataclass
from typing import Any

from bpformat import container
from bpformat._utils.atomic_write import reject_if_unreadable, stage_file
from bpformat.container import Snapshot
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model
from bpformat.errors import check_integrity, parse_as
from bpformat.forest.layers import Layer
from bpformat.layouts.mapped.file import pack_forest, unpack_forest
from bpformat.layouts.metadata import read_layer, read_metadata, write_layer_extras, write_metadata
from bpformat.tables.field import Field
from bpformat.typing import Record, StrPath


@dataclass(frozen=True)
class StoredClassifier:
    model: Model
    top_layer: Layer
    """`model.forest` with its leaf values."""
    target: Field
    classes: list[Any]
    """The sorted classes, as Python scalars in their stored representation."""
    training: Record
    """The training parameters and scores. They do not affect predictions."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (*self.model.layers, self.top_layer)


def write_classifier(path: StrPath, classifier: StoredClassifier, *, overwrite: bool) -> None:
    """Write a file atomically. It replaces nothing unless it can be read."""
    with stage_file(path, overwrite=overwrite) as temporary_file:
        _write_sections(temporary_file, classifier, overwrite)
        with reject_if_unreadable(temporary_file), Snapshot(temporary_file) as snapshot:
            read_classifier(snapshot)


def _write_sections(path: StrPath, classifier: StoredClassifier, overwrite: bool) -> None:
    metadata = DatasetMetadata(classifier.model, "classification", (classifier.target,))
    with container.create_container(path, overwrite=overwrite, growable=False) as writer:
        sections = {
            "extras": write_layer_extras(writer, classifier.top_layer),
            "classes": writer.add_section(container.pack_record(classifier.classes)),
            "training": writer.add_section(container.pack_record(classifier.training)),
        }
        writer.commit({"layout": "classifier", **write_metadata(writer, metadata, 0, pack_forest), **sections})


def read_classifier(snapshot: Snapshot) -> StoredClassifier:
    metadata, _ = read_metadata(snapshot, unpack_forest)
    with parse_as("classifier"):
        (target,) = metadata.targets
        classes = container.unpack_record(snapshot.read(snapshot.manifest["classes"]))
        training = container.unpack_record(snapshot.read(snapshot.manifest["training"]))
        top_layer = read_layer(snapshot, metadata.model.forest, snapshot.manifest["extras"])
        sorted_classes = sorted(target.validate_values(classes))
        classifier = StoredClassifier(metadata.model, top_layer, target, sorted_classes, {**training})
    class_counts = {layer.values.class_count for layer in classifier.layers if layer.values}
    check_integrity(
        top_layer.values and class_counts == {len(classes)} and sorted_classes == classes,
        "the leaf values do not match the classes",
    )
    return classifier
