import random

import pytest

from tests.corruption.harness import FuzzTarget
from tests.corruption.samples import KINDS

HDF5_KINDS = ("hdf5", "ercp", "lossless_hdf5", "lossless_ercp")


@pytest.fixture(scope="module", params=KINDS)
def target(request, tmp_path_factory):
    return FuzzTarget(request.param, tmp_path_factory.mktemp(request.param))


def sample_offsets(data, count):
    """Sample `count` nonzero bytes with a fixed seed, and a tenth as many zero bytes, which are mostly padding."""
    rng = random.Random(0)
    nonzero_offsets = [offset for offset, byte in enumerate(data) if byte]
    zero_offsets = [offset for offset, byte in enumerate(data) if not byte]
    offsets = rng.sample(nonzero_offsets, min(count, len(nonzero_offsets)))
    return offsets + rng.sample(zero_offsets, min(count // 10, len(zero_offsets)))


def test_truncated_file_is_rejected(target):
    size = len(target.original_bytes)
    lengths = [*range(16), *range(16, size, 1 + size // 100), *range(size - 16, size)]
    assert all(map(target.truncate_file, lengths))


def test_corrupt_byte_gives_error_or_original_results(target):
    offsets = sample_offsets(target.original_bytes, 20 if target.kind in HDF5_KINDS else 60)
    rejections = [
        target.flip_bits(offset, 1 + offset % 255, all_queries=index % 40 == 0) for index, offset in enumerate(offsets)
    ]
    assert all(rejections) or (target.kind in HDF5_KINDS and any(rejections))  # HDF5 files have unused bytes.


def test_reassembled_file_without_mutations_is_accepted(target):
    assert not target.mutate_structure(b"")


def test_structural_mutation_raises_only_bpformat_errors(target):
    rng = random.Random(0)
    rejections = [target.mutate_structure(rng.randbytes(6)) for _ in range(15 if target.kind in HDF5_KINDS else 40)]
    assert any(rejections)
