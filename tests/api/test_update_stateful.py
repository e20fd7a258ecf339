"""Any sequence of updates and conversions gives the same rows as a dict model, also to concurrent readers."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import bpformat as bp
from bpformat.api.update import append, compact, delete, update_rows
from bpformat.core import metadata
from bpformat.layouts.mapped import merged_segment, segment, update
from bpformat.typing import LAYOUTS
from tests.api.update_samples import fit_forest, make_table, write_file

POOL = make_table(60, 5)


class UpdateMachine(RuleBasedStateMachine):
    def __init__(self, make_id, is_directory):
        super().__init__()
        self.directory, self.make_id = tempfile.TemporaryDirectory(), make_id
        self.path = Path(self.directory.name, "dataset")
        self.codes = next(fit_forest().encode_table(POOL))
        self.next_index, self.deleted_ids = 30, []
        ids = [make_id(n) if make_id else n for n in range(30)]
        table = POOL[:30].assign(y=np.arange(30, dtype="int8") % 2, key=ids)
        self.files = [self.path / f"{index}.bitpaths" for index in range(3)] if is_directory else [self.path]
        self.files[0].parent.mkdir(exist_ok=True)
        self.rows = {}  # id: (index in POOL, label, index in files)
        for file_index, indices in enumerate(np.split(np.arange(30), len(self.files))):
            write_file(self.files[file_index], table.iloc[indices], id=make_id and "key", task="classification")
            self.rows |= {ids[n]: (n, n % 2, file_index) for n in indices}
        delete(self.path, [])  # Gives a directory its manifest.
        self.reader, self.reader_rows = bp.open(self.path, threads=1), self.rows
        self.history, self.is_stopped = [self.rows], threading.Event()
        self.executor, shared_reader = ThreadPoolExecutor(2), bp.open(self.path, threads=1)
        self.futures = [self.executor.submit(self.read_until_stopped, reader) for reader in (shared_reader, None)]

    def teardown(self):
        self.is_stopped.set()
        self.executor.shutdown()
        self.directory.cleanup()
        for future in self.futures:
            future.result()

    def read_until_stopped(self, reader):
        """Refresh `reader`, or reopen the dataset. It must show a state that was current during that call."""
        while not self.is_stopped.wait(0.15):
            oldest_index = max(0, len(self.history) - 2)  # The last state may not be committed yet.
            if reader is not None:
                reader.refresh()
            dataset = bp.open(self.path, threads=1) if reader is None else reader
            ids = dataset.ids.tolist()
            states = [rows for rows in self.history[oldest_index:] if list(rows) == ids]
            assert any(dataset.labels.tolist() == [row[1] for row in rows.values()] for rows in states)

    def expect_rows(self, rows):
        """Record the state that the next call commits."""
        self.rows = dict(sorted(rows.items(), key=lambda item: item[1][2]))
        self.history.append(self.rows)

    @rule(
        start=st.integers(0, 59),
        row_count=st.sampled_from([0, 1, 1, 3, 50]),
        label=st.sampled_from([0, 1, 7, 300, 2**40]),
        reuse_deleted_id=st.booleans(),
        to_first_file=st.booleans(),
    )
    def append_rows(self, start, row_count, label, reuse_deleted_id, to_first_file):
        pool_indices, ids = (
            np.arange(start, start + row_count) % 60,
            list(range(self.next_index, self.next_index + row_count)),
        )
        if self.make_id:
            ids = list(map(self.make_id, ids))
            ids[:1] = [self.deleted_ids.pop()] if reuse_deleted_id and ids and self.deleted_ids else ids[:1]
        path, file_index = (self.files[0], 0) if to_first_file else (self.path, len(self.files) - 1)
        new_rows = {id: (pool_index, label, file_index) for id, pool_index in zip(ids, pool_indices, strict=True)}
        self.expect_rows(self.rows | new_rows)
        assert append(path, POOL.iloc[pool_indices].assign(y=label, key=ids), threads=1).tolist() == ids
        self.next_index += row_count

    @rule(start=st.integers(0, 70), step=st.sampled_from([1, 2, 9, 1000]))
    def delete_rows(self, start, step):
        ids = list(self.rows)[start % max(1, len(self.rows)) :: step]
        self.expect_rows({id: row for id, row in self.rows.items() if id not in ids})
        delete(self.path, ids[::-1], threads=1)
        self.deleted_ids += ids

    @rule(start=st.integers(0, 70), step=st.sampled_from([1, 7, 1000]), label=st.sampled_from([0, 5, 300, 2**40]))
    def update_labels(self, start, step, label):
        ids = list(self.rows)[start % max(1, len(self.rows)) :: step]
        self.expect_rows(self.rows | {id: (self.rows[id][0], label, self.rows[id][2]) for id in ids})
        update_rows(self.path, {"key" if self.make_id else "id": ids[::-1], "y": [label] * len(ids)}, threads=1)

    @precondition(lambda self: self.make_id)
    @rule(start=st.integers(0, 70), step=st.sampled_from([1, 7, 1000]), to_first_file=st.booleans())
    def replace_rows(self, start, step, to_first_file):
        ids = [self.make_id(self.next_index), *list(self.rows)[start % max(1, len(self.rows)) :: step]]
        pool_indices = np.arange(start, start + len(ids)) % 60
        path, file_index = (self.files[0], 0) if to_first_file else (self.path, len(self.files) - 1)
        new_rows = {id: (pool_index, 1, file_index) for id, pool_index in zip(ids, pool_indices, strict=True)}
        self.expect_rows({id: row for id, row in self.rows.items() if id not in new_rows} | new_rows)
        append(path, POOL.iloc[pool_indices].assign(y=1, key=ids), replace=True, threads=1)
        self.next_index += 1

    @precondition(lambda self: self.rows and self.deleted_ids)
    @rule(index=st.integers(0, 999))
    def reject_invalid_ids(self, index):
        id = list(self.rows)[index % len(self.rows)]
        with pytest.raises(bp.InputError, match="has no id"):
            delete(self.path, [id, self.deleted_ids[index % len(self.deleted_ids)]])
        if self.make_id:
            with pytest.raises(bp.InputError, match="already has"):
                append(self.path, POOL[:2].assign(y=2**50, key=[self.make_id(self.next_index), id]))

    @rule()
    def compact_file(self):
        compact(self.path, threads=1)

    @rule(layout=st.sampled_from(LAYOUTS), index=st.integers(0, 2))
    def convert_in_place(self, layout, index):
        path = self.files[index % len(self.files)]
        bp.convert(path, path, layout=layout, overwrite=True, threads=1).close()
        if index != 1 or path == self.path:  # The middle shard is never appended to, so it can stay immutable.
            self.check_file_matches_model()
            bp.convert(path, path, layout="mapped", overwrite=True, threads=1).close()

    @rule()
    def check_and_refresh_reader(self):
        self.assert_rows_equal(self.reader, self.reader_rows)
        self.reader.refresh()
        self.reader_rows = self.rows
        self.assert_rows_equal(self.reader, self.rows)

    @invariant()
    def check_file_matches_model(self):
        bp.verify(self.path)
        self.assert_rows_equal(bp.open(self.path, threads=1), self.rows)

    def assert_rows_equal(self, dataset, rows):
        ids, codes = list(rows), self.codes[[pool_index for pool_index, _, _ in rows.values()]]
        labels = [label for _, label, _ in rows.values()]
        assert (dataset.ids.tolist(), dataset.labels.tolist(), dataset.classes.tolist()) == (
            ids,
            labels,
            sorted(set(labels)),
        )
        np.testing.assert_array_equal(dataset.codes(), codes)
        nearest = np.argsort(np.bitwise_count(codes ^ self.codes[0]).sum(1), kind="stable")[:7]
        assert dataset.search(self.codes[0], 7)[1][0].tolist() == [ids[row] for row in nearest]


ID_FACTORIES = {"automatic": None, "int": lambda n: n * 7919 % 10_007, "text": "k{}".format}


@pytest.mark.parametrize(
    ("id_kind", "is_directory"),
    [("automatic", False), ("int", False), ("text", False), ("automatic", True), ("text", True)],
)
def test_update_sequences_match_dict_model(id_kind, is_directory, monkeypatch):
    # Small limits, so that a few rows exercise multiple segments, tiers and id lookup tables.
    monkeypatch.setattr(metadata, "_MAX_SEGMENT_ROWS", 40)
    monkeypatch.setattr(merged_segment, "_MAX_MERGED_BYTES", 16 * 270)
    monkeypatch.setattr(update, "_MIN_TIER_ROWS", 1)
    monkeypatch.setattr(update, "_MAX_SPACE_AMPLIFICATION", 1.8)
    monkeypatch.setattr(segment, "_MIN_LOOKUP_ROWS", 4)
    limits = {"max_examples": 3, "stateful_step_count": 20, "derandomize": True, "database": None, "deadline": None}
    run_state_machine_as_test(
        lambda: UpdateMachine(ID_FACTORIES[id_kind], is_directory),
        settings=settings(**limits, suppress_health_check=HealthCheck),
    )
