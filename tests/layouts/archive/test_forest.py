import dataclasses

import numpy as np
import pytest

from bpformat.errors import CorruptFileError
from bpformat.forest.structure import LEAF, Forest
from bpformat.layouts.archive.coder import ArithmeticCoder
from bpformat.layouts.archive.forest import pack_forest, unpack_forest
from bpformat.layouts.archive.integers import code_counts
from spec.reference_reader import archive as reference
from tests.forest.arbitrary import make_arbitrary_forest
from tests.layouts.archive.samples import generate_full_forest

RNG = np.random.default_rng(0)
FLOAT32_VALUES = np.sort(RNG.normal(size=60).astype(np.float32)).astype(np.float64)
THRESHOLDS = {
    "decimals": np.unique(RNG.normal(size=60).round(3)),
    "halves": np.arange(-30, 30) + 0.5,
    "halves and infinities": np.array([-np.inf, -0.05, 0.15, np.inf]),
    "float32": FLOAT32_VALUES,
    "midpoints": (FLOAT32_VALUES[1:] + FLOAT32_VALUES[:-1]) / 2,
    "any bits": np.unique(RNG.integers(-(2**62), 2**62, 60).view(np.float64).clip(-1e300, 1e300)),
    "extremes": np.array([-np.inf, -1.7976931348623157e308, -5e-324, -0.0, 5e-324, 2.0**63, np.inf]),
    "minus zero": np.array([-1.0, -0.0, 1.0]),
    "large": np.array([1e18, 1.7e18, 3e22]),
}


def build_stump(thresholds):
    thresholds = thresholds[~np.isnan(thresholds)]
    nodes = np.array([0, LEAF, LEAF], np.int32), np.zeros(3, np.int32), np.zeros(3, bool)
    return Forest(1, *nodes, thresholds, np.array([0, len(thresholds)]))


def assert_forest_round_trip(forest):
    decoded = unpack_forest(pack_forest(forest))
    assert decoded.depth == forest.depth
    assert {name: array.tobytes() for name, array in decoded.to_arrays().items()} == {
        name: array.tobytes() for name, array in forest.to_arrays().items()
    }


@pytest.mark.parametrize("seed", range(30))
def test_forest_round_trips_and_matches_reference_reader(seed):
    forest = make_arbitrary_forest(np.random.default_rng(seed))
    assert_forest_round_trip(forest)
    reference_forest = reference.read_forest(pack_forest(forest))
    for name in ("column", "test", "missing_right"):
        assert [getattr(node, name) for node in reference_forest.nodes] == getattr(forest, name).tolist()
    assert [member for members in reference_forest.sets for member in members] == forest.set_members.tolist()
    assert (
        forest.node_numbers is None or [node.number for node in reference_forest.nodes] == forest.node_numbers.tolist()
    )


@pytest.mark.parametrize("name", THRESHOLDS)
def test_thresholds_round_trip_bit_for_bit(name):
    forest = build_stump(THRESHOLDS[name])
    assert_forest_round_trip(forest)
    assert np.array(reference.read_forest(pack_forest(forest)).thresholds[0]).tobytes() == forest.thresholds.tobytes()


@pytest.mark.parametrize(("name", "max_bits"), [("halves", 3), ("decimals", 12), ("float32", 28), ("midpoints", 30)])
def test_threshold_size_is_close_to_its_precision(name, max_bits):
    extra_bytes = len(pack_forest(build_stump(THRESHOLDS[name]))) - len(pack_forest(build_stump(THRESHOLDS[name][:1])))
    assert 8 * extra_bytes < max_bits * len(THRESHOLDS[name])


def test_breadth_first_node_numbers_take_few_bytes():
    forest = generate_full_forest(np.random.default_rng(1), 20, 6, 5)
    assert len(pack_forest(forest)) < len(pack_forest(dataclasses.replace(forest, node_numbers=None))) + 80


def test_forest_without_columns_round_trips():
    assert_forest_round_trip(
        Forest(8, np.full(3, LEAF), np.zeros(3, int), np.zeros(3, bool), np.zeros(0), np.zeros(1, int))
    )


def test_highly_compressible_forest_is_padded_and_round_trips():
    members = np.arange(4_300_000, dtype=np.int32)
    forest = dataclasses.replace(build_stump(np.zeros(1)), set_members=members, set_offsets=np.array([0, len(members)]))
    packed = pack_forest(forest)
    assert len(packed) == (len(members) + 6 - 2**22) // 64
    assert np.array_equal(unpack_forest(packed).set_members, members)


@pytest.mark.parametrize("index", range(7))
@pytest.mark.parametrize("declared_value", [2**27, 2**40, -1])
def test_short_stream_declaring_huge_forest_is_rejected(index, declared_value):
    counts, coder = [8, 0, 1, 0, 0, 0, 0], ArithmeticCoder()
    counts[index] = declared_value
    code_counts(coder, *counts)
    with pytest.raises(CorruptFileError, match="the forest declares"):
        unpack_forest(coder.finish() + bytes(8))


def test_every_truncation_and_corrupted_byte_is_rejected():
    packed = pack_forest(make_arbitrary_forest(np.random.default_rng(4)))
    for length in range(len(packed)):
        with pytest.raises(CorruptFileError):
            unpack_forest(packed[:length])
        with pytest.raises(CorruptFileError):
            unpack_forest(packed[:length] + bytes([packed[length] ^ 0x55]) + packed[length + 1 :])
