"""A fit that rejects its input releases the input's stream."""

import pyarrow as pa
import pytest

import bpformat as bp


class TrackedStream:
    """An Arrow stream that records when its reader is released."""

    def __init__(self):
        self.is_released = False

    def __arrow_c_stream__(self, requested_schema=None):
        batch = pa.record_batch({"x": [1, 2, 3]})

        def iter_batches():
            try:
                yield
                yield batch
            finally:
                self.is_released = True

        batches = iter_batches()
        next(batches)  # Enters the `try` block.
        return pa.RecordBatchReader.from_batches(batch.schema, batches).__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize(
    "fit",
    [
        lambda table: bp.BitpathsClassifier().fit(table, None),
        lambda table: bp.DeepForestClassifier().fit(table, None),
        lambda table: bp.ProbabilityTree.fit(table, columns=["absent"]),
        lambda table: bp.ProbabilityTree.fit({"y": [1]}).compare(table),
        lambda table: bp.evaluate(table, target=[[1, 2], [3]]),
    ],
)
def test_stream_is_released_while_the_traceback_is_alive(fit):
    stream = TrackedStream()
    with pytest.raises(bp.InputError) as raised:
        fit(stream)
    assert raised.tb and stream.is_released
