import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import bpformat as bp
from bpformat.cli import main
from tests.api.test_column_info import write_without_summaries


@pytest.fixture(scope="module")
def skewed_table():
    rng, row_count = np.random.default_rng(0), 4000
    table = pd.DataFrame(rng.normal(size=(row_count, 6))).add_prefix("x")
    table["country"] = rng.choice(list("abcdefgh"), row_count, p=[0.01] * 6 + [0.93, 0.01])
    table["gain"] = np.where(rng.random(row_count) < 0.93, 0, rng.integers(100, 20_000, row_count))
    table["rate"] = np.where(rng.random(row_count) < 0.93, 0.35, rng.random(row_count)).astype(np.float32)
    return table.assign(label=table["x0"] + table["x1"] + rng.normal(size=row_count) > 0)


@pytest.mark.parametrize("has_summaries", [True, False])
def test_skewed_columns_decode_to_their_frequent_value(skewed_table, has_summaries, tmp_path):
    dataset = bp.compress(skewed_table, tmp_path / "file", target="label", trees=20)
    if not has_summaries:
        dataset = bp.open(write_without_summaries(tmp_path / "file", tmp_path / "stripped"))
    decoded = dataset.decode()
    np.testing.assert_array_equal(dataset.encode(decoded), dataset.codes())
    pd.testing.assert_frame_equal(dataset.decode([9, 2]), decoded.loc[[9, 2]], check_dtype=False)
    for name in ["country", "gain", "rate"] if has_summaries else ["country", "gain"]:
        assert (decoded[name] == skewed_table[name])[decoded[name].notna()].mean() > 0.9


@pytest.mark.parametrize("has_summaries", [True, False])
def test_extreme_values_encode_to_the_stored_codes(has_summaries, tmp_path):
    rng = np.random.default_rng(0)
    pools = {
        "huge": np.array([-np.inf, -1.7e308, -1, 0, 5e-324, 1.7e308, np.inf, np.nan]),
        "single": np.array([-3e38, 1e-40, 1, 1 + 2**-23, 16777216, np.nan], np.float32),
        "unsigned": np.array([0, 2**63, 2**64 - 2, 2**64 - 1], np.uint64),
        "byte": np.array([-128, 0, 127], np.int8),
        "time": np.array([0, 1, 2**62, 2**62 + 1], "datetime64[ns]"),
    }
    source = pd.DataFrame({name: rng.choice(pool, 300) for name, pool in pools.items()})
    dataset = bp.compress(source, tmp_path / "file", target=rng.integers(0, 2, 300), trees=5, depth=3)
    assert json.dumps(dataset.info(), allow_nan=False)
    if not has_summaries:
        dataset = bp.open(write_without_summaries(tmp_path / "file", tmp_path / "stripped"))
    np.testing.assert_array_equal(dataset.encode(dataset.decode()), dataset.codes())


def test_decoded_output_is_marked_as_lossy(mapped_path, tmp_path):
    assert bp.open(mapped_path).decode().attrs == {"lossy": True}
    main(["decode", str(mapped_path), "-o", str(tmp_path / "rows.parquet")])
    assert pq.read_schema(tmp_path / "rows.parquet").pandas_metadata["attributes"] == {"lossy": True}


@pytest.mark.parametrize("target", ["label", ["count", "noise"]])
def test_boosting_on_decoded_rows_approaches_the_source_only_with_enough_bits(table, target):
    source = table[:400].assign(noise=table["size"].fillna(0) * 2)
    options = {"target": target, "folds": 2, "sizes": False, "threads": 1}
    options["task"] = "classification" if target == "label" else "regression"
    scores = bp.evaluate(source, methods=["baseline", "boosting", "decoded"], **options)["score"]
    coarse_score = bp.evaluate(source, methods="decoded", trees=1, depth=1, **options)["score"].item()
    assert scores["decoded"] == pytest.approx(scores["boosting"], abs=0.06)
    assert max(scores["baseline"], coarse_score) < scores["decoded"] - 0.1
