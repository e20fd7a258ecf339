"""Generated columns, and a bit-for-bit comparison."""

import numpy as np
import pyarrow as pa

from bpformat.layouts.archive.values import decode_columns, encode_columns
from bpformat.tables.arrays import from_numpy, get_storage_dtype
from bpformat.tables.buffers import to_buffers
from bpformat.tables.field import Field

TYPES = [
    *map(
        pa.type_for_alias,
        ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"],
    ),
    pa.large_string(),
    pa.date32(),
    pa.time64("us"),
    pa.timestamp("ns", "Europe/Paris"),
    pa.duration("s"),
]
SHAPES = ["constant", "few", "extremes", "walk", "sparse", "sentinel", "skewed", "noise"]


def generate_values(rng, dtype, shape, row_count):
    noise = rng.integers(256, size=row_count * dtype.itemsize, dtype=np.uint8).view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        extremes = np.array([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, info.max, info.smallest_subnormal, 1], dtype)
        extremes[-1:].view(f"u{dtype.itemsize}")[:] = extremes[2:3].view(f"u{dtype.itemsize}") + 1  # A signaling NaN.
    else:
        extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    if shape in ("noise", "constant", "few"):
        return (
            noise
            if shape == "noise"
            else noise[rng.integers(min(1 if shape == "constant" else 30, row_count) or 1, size=row_count)]
        )
    if shape == "extremes":
        return rng.choice(extremes, row_count)
    integers = {
        "walk": rng.integers(-9, 11, row_count).cumsum() * 3,
        "sparse": rng.integers(5000, size=row_count) * (rng.random(row_count) < 0.2),
        "sentinel": np.where(rng.random(row_count) < 0.1, -999_000, rng.integers(9000, size=row_count)),
        "skewed": rng.lognormal(6, 2, row_count).astype(np.int64),
    }[shape]
    if dtype.kind != "f":
        return integers.astype(dtype)
    values = (integers / 100).astype(rng.choice([np.float32, np.float64])).astype(dtype)
    return np.where(rng.random(row_count) < 0.02, rng.choice(extremes, row_count), values)


def generate_array(rng, arrow_type, shape, row_count, null_fraction=0.0):
    """Generate an array with a non-zero offset."""
    null_mask = rng.random(row_count + 3) < null_fraction
    if arrow_type == pa.large_string():
        numbers = generate_values(rng, np.dtype("i4"), shape, row_count + 3).tolist()
        return pa.array([f"é\0{number}" * (number % 3) for number in numbers], arrow_type, mask=null_mask)[3:]
    dtype = get_storage_dtype(arrow_type)
    values = generate_values(rng, np.dtype("u1") if dtype.kind == "b" else dtype, shape, row_count + 3)
    if dtype.kind == "b" or pa.types.is_time(arrow_type):
        values = values % (2 if dtype.kind == "b" else 86_400 * 10**6)
    return from_numpy(values, null_mask, arrow_type)[3:]


def generate_related_arrays(rng, row_count):
    """Generate columns that are copies, sums, products, functions and one-hot encodings of each other."""
    first, second = rng.integers(1000, 90_000, (2, row_count))
    category, customer = rng.integers(4, size=row_count), rng.integers(row_count // 4, size=row_count)
    columns = [first, second, first + second, first * second // 10**6, np.roll(first, -1), category * 7 % 3 - 1]
    columns += [category == value for value in range(4)]
    columns += [customer, first[customer], customer % 3, np.array(["a", "bb", "c"])[customer % 3]]
    arrays = [pa.array(column) for column in columns]
    return [*arrays[:-1], arrays[-1].cast(pa.large_string())]


def build_fields(arrays):
    return [Field.from_arrow_type(f"column{index}", array.type) for index, array in enumerate(arrays)]


def to_bytes(array):
    return array.type, {name: buffer.tobytes() for name, buffer in to_buffers(array).items()}


def assert_round_trip(arrays):
    """Return the encoded size."""
    fields = build_fields(arrays)
    data = encode_columns(fields, arrays)
    decoded = decode_columns(fields, np.frombuffer(data, np.uint8), len(arrays[0]))
    assert list(map(to_bytes, decoded)) == list(map(to_bytes, arrays))
    return len(data)
