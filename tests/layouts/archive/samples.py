"""Generated forests, rows and archives."""

import numpy as np
import pyarrow as pa

from bpformat.container import Snapshot
from bpformat.core.batch import Batch
from bpformat.core.metadata import DatasetMetadata
from bpformat.core.model import Model
from bpformat.forest.builder import Tree, build_forest
from bpformat.forest.encoder import Encoder
from bpformat.layouts.archive.file import read_archive, write_archive
from bpformat.tables.field import Field
from bpformat.tables.schema import Schema


def generate_full_forest(rng, tree_count, depth, column_count, category_count=0):
    """Generate complete trees in level order, with thresholds from 0 to 1 or sets over `category_count` categories."""
    node_count, split_count = 2 ** (depth + 1) - 1, 2**depth - 1
    left = np.where(np.arange(node_count) < split_count, 2 * np.arange(node_count) + 1, -1)

    def generate_tree():
        set_count = split_count if category_count else 0
        members = (np.flatnonzero(rng.random(category_count) < 0.5).tolist() for _ in range(set_count))
        tests = (
            rng.integers(column_count, size=node_count),
            rng.random(node_count).round(2),
            rng.random(node_count) < 0.5,
        )
        return Tree(left, left + 1, *tests, dict(enumerate(map(tuple, members))))

    return build_forest([generate_tree() for _ in range(tree_count)], column_count)


def build_dataset(forest, feature_matrix, labels=(), task="classification", kept=(), ids=None):
    """Return metadata and one batch. int64 `ids` are treated as automatic."""
    ids = pa.array(np.arange(len(feature_matrix))) if ids is None else ids
    metadata = DatasetMetadata(
        Model(Schema.from_names(forest.column_count), forest, "imported"),
        task if labels else None,
        targets=tuple(Field.from_arrow_type(f"y{i}", array.type) for i, array in enumerate(labels)),
        id=None if ids.type == pa.int64() else Field.from_arrow_type("key", ids.type),
        kept=tuple(Field.from_arrow_type(f"kept{i}", array.type) for i, array in enumerate(kept)),
    )
    return metadata, Batch(Encoder(forest).encode(feature_matrix), ids, labels, kept)


def read_rows(path, threads=None):
    with Snapshot(path) as snapshot:
        return Batch.concatenate(list(read_archive(snapshot, threads).iter_batches()))


def assert_round_trip(path, metadata, batch):
    write_archive(path, metadata, [batch], overwrite=True)
    decoded = read_rows(path)
    assert np.array_equal(decoded.codes, batch.codes)
    assert list(decoded.columns) == list(batch.columns)


def count_section_bytes(path, name):
    with Snapshot(path) as snapshot:
        return sum(chunk[name].length for chunk in snapshot.manifest["chunks"])
