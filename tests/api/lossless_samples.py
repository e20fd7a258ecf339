"""Seeded tables with every value type that can be stored exactly."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa


def make_floats(rng, row_count, dtype):
    """Generate ordinary values mixed with NaNs of any payload, signed zeros, infinities and subnormals."""
    values = rng.normal(size=row_count).round(rng.integers(1, 17)).astype(dtype)
    special = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal], dtype)
    values[rng.random(row_count) < 0.2] = rng.choice(special)
    values[: len(special)] = special
    values.view(f"u{values.itemsize}")[0] += 5
    return values


def make_arrow_table(seed, row_count=150):
    rng = np.random.default_rng(seed)

    def make_column(values, type=None):
        return pa.array(values, type, mask=rng.random(row_count) < rng.choice([0, 0.2]))

    def make_decimals(digits, type):
        unscaled = [int("".join(map(str, rng.integers(10, size=digits)))) for _ in range(row_count)]
        return make_column([decimal.Decimal(f"{value}e-{type.scale}") for value in unscaled], type)

    words = rng.choice(["", " ", "NA", "?", "durée", "dure\u0301e", "a\r\nb", "\0", "007", "=1+1"], row_count).tolist()
    ticks = rng.integers(0, 86_400, row_count)
    columns = {
        f"{dtype.__name__}": make_column(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, row_count, dtype, True))
        for dtype in (np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64)
    }
    columns |= {
        dtype.__name__: make_column(make_floats(rng, row_count, dtype))
        for dtype in (np.float16, np.float32, np.float64)
    }
    columns |= {
        str(type): make_column(words, pa.string()).cast(type)
        for type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())
    }
    columns |= {
        "bool": make_column(rng.random(row_count) < 0.5),
        "null": pa.nulls(row_count),
        "price": make_decimals(7, pa.decimal128(18, 3)),
        "long decimal": make_decimals(30, pa.decimal128(38, 10)),
        "integer decimal": make_decimals(17, pa.decimal256(40, 0)),
        "date32": make_column(ticks.astype(np.int32)).cast(pa.date32()),
        "date64": make_column(ticks * 86_400_000).cast(pa.date64()),
        "time32": make_column(ticks.astype(np.int32)).cast(pa.time32("s")),
        "time64": make_column(ticks * 10**9).cast(pa.time64("ns")),
        "zoned": make_column(ticks * 10**9 + 1).cast(pa.timestamp("ns", "Europe/Oslo")),
        "naive": make_column(ticks * 1000).cast(pa.timestamp("s")),
        "duration": make_column(ticks - 500).cast(pa.duration("ms")),
        "category": pa.DictionaryArray.from_arrays(
            make_column(rng.integers(3, size=row_count, dtype=np.int8)), ["z", "m", "a", "unused"], ordered=True
        ),
        "free text": make_column([f"note {rng.random()}" for _ in range(row_count)]),
        "label": pa.array(rng.choice(["yes", "no"], row_count)),
        "key": pa.array(rng.permutation(row_count) + 1000 * seed, pa.int32()),
    }
    return pa.table({name: columns[name] for name in rng.permutation(list(columns))})


def make_frame(seed, row_count=150):
    rng = np.random.default_rng(seed)
    is_missing = rng.random(row_count) < 0.2
    integers = pd.Series(rng.integers(5, size=row_count))
    words = pd.Series(rng.choice(["a", "b", "NA", ""], row_count))
    return pd.DataFrame(
        {
            "float64": make_floats(rng, row_count, np.float64),
            "float32": make_floats(rng, row_count, np.float32),
            "float16": make_floats(rng, row_count, np.float16),
            "label": pd.Categorical(rng.choice(["yes", "no"], row_count), ["yes", "no", "unused"]),
            "int16": integers.astype("int16"),
            "Int64": integers.astype("Int64").mask(is_missing),
            "UInt8": integers.astype("UInt8"),
            "Float64": integers.astype("Float64").mask(is_missing),
            "arrow": integers.astype("int32[pyarrow]").mask(is_missing),
            "bool": is_missing,
            "boolean": (integers > 2).astype("boolean").mask(is_missing),
            "str": words.mask(is_missing),
            "string": words.astype("string").mask(is_missing),
            "object": words.astype(object).mask(is_missing, None),
            "object integers": integers.astype(object),
            "decimal": [decimal.Decimal(int(value)).scaleb(-2) for value in rng.integers(10**6, size=row_count)],
            "integer category": pd.Categorical(integers, [4, 3, 2, 1, 0, 9], ordered=True),
            "zoned": pd.to_datetime(integers, unit="D").dt.tz_localize("Asia/Tokyo").mask(is_missing),
            "date": pd.to_datetime(integers, unit="D").dt.date,
            "duration": pd.to_timedelta(integers, unit="h"),
        }
    )


def assert_identical_tables(actual, expected):
    """Compare names, types and values. Floats are compared by their bits."""
    assert actual.schema.remove_metadata() == expected.schema.remove_metadata()
    for name in expected.column_names:
        columns = [table[name].combine_chunks() for table in (actual, expected)]
        if pa.types.is_floating(columns[0].type):
            columns = [column.view(pa.type_for_alias(f"uint{column.type.bit_width}")) for column in columns]
        assert columns[0].equals(columns[1]), name


def assert_identical_frames(actual, expected):
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), check_exact=True)
    for name, dtype in expected.dtypes.items():
        if isinstance(dtype, np.dtype) and dtype.kind == "f":
            assert actual[name].to_numpy().tobytes() == expected[name].to_numpy().tobytes(), name
