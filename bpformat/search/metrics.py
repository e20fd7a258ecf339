"""Distance metrics, and the preparation of queries for them.

A distance is a sum of terms. For `hamming`, a term is a byte, and costs its differing bits. For the other metrics, a
term is a tree, which spans one or more bytes (its *steps*), and costs the maximum of a table lookup for each nibble:

    leaf    1 for a nibble that differs
    ercp    twice the length of the query's path from the first differing bit down. Adding the stored row's total depth
            and subtracting the query's gives depth(a) + depth(b) - 2 * depth(common ancestor)
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpformat._utils.binding import bind_kernel
from bpformat._utils.jit import bare_kernel
from bpformat.typing import Codes

_EIGHT_COPIES = np.uint64(0x0101010101010101)


class QueryBatch(NamedTuple):
    """Queries in the layout that the SIMD code reads."""

    tables: np.ndarray
    """uint8[query, step, nibble, 16]. Empty for `hamming`."""
    repeated_bytes: np.ndarray
    """uint64[query, byte]: eight copies of each byte of the code."""
    biases: np.ndarray
    """int64[query]: the amount to subtract from a sum to get a distance."""
    step_bytes: np.ndarray
    """The index of the code byte that each step reads."""
    term_count: int
    terms_per_chunk: int
    """The number of terms whose sum always fits in a uint8."""
    steps_per_tree: int | None
    """None if terms are bytes, for which numba compiles a separate kernel."""


class DistanceMetric:
    """A metric over the codes of one forest. `compute_leaf_depths` maps codes to uint8[code, tree]."""

    def __init__(
        self, name: str, tree_count: int, depth: int, compute_leaf_depths: Callable[[Codes], np.ndarray]
    ) -> None:
        self.name, self._depth, self._compute_leaf_depths = name, depth, compute_leaf_depths
        code_bits = tree_count * depth
        self.code_bytes = (code_bits + 7) // 8
        self.max_distance = {"hamming": code_bits, "leaf": tree_count, "ercp": 2 * code_bits}[name]
        self.sum_dtype = np.dtype(np.uint16 if 5 * 8 * self.code_bytes < 0xFFFF else np.uint32)
        self._last_byte_mask = 0xFF << (-code_bits % 8) & 0xFF
        self._loop_shape: tuple[int, int, int | None]
        if name == "hamming":
            self._tables, self._step_bytes = np.zeros((0, 0), np.uint64), np.zeros(0, np.int64)
            self._table_offsets, self._loop_shape = self._step_bytes, (self.code_bytes, 255 // 8, None)
            return
        tree_starts = np.arange(0, code_bits, depth)
        steps_per_tree = int((tree_starts % 8 + depth + 7).max() // 8)
        step_bytes = tree_starts[:, None] // 8 + np.arange(steps_per_tree)
        bit_offsets, step_tables = np.unique((8 * step_bytes - tree_starts[:, None]).ravel(), return_inverse=True)
        self._tables = np.concatenate(list(map(self._build_tables, bit_offsets))).reshape(-1, 32).view(np.uint64)
        self._table_offsets = 256 * step_tables
        self._step_bytes = np.minimum(step_bytes.ravel(), self.code_bytes - 1)  # A step past its tree's end costs 0.
        self._loop_shape = tree_count, 255 // (2 * depth if name == "ercp" else 1), steps_per_tree

    @property
    def bytes_per_query(self) -> int:
        """The size of one query in a `QueryBatch`."""
        return 32 * len(self._step_bytes) + 8 * self.code_bytes

    def prepare_queries(self, codes: Codes) -> QueryBatch:
        tables, biases = np.empty((len(codes), len(self._step_bytes), 2, 16), np.uint8), np.zeros(len(codes), np.int64)
        batch = QueryBatch(tables, np.empty(codes.shape, np.uint64), biases, self._step_bytes, *self._loop_shape)
        _fill_queries(*self._list_arguments(codes.copy(), batch))
        if self.name == "ercp":
            self._subtract_depths(batch)
        return batch

    def bind_queries(self, codes: Codes, batch: QueryBatch) -> Callable[[], None]:
        """Return a function that overwrites `batch` with the current content of `codes`."""
        fill_queries = bind_kernel(_fill_queries, *self._list_arguments(codes, batch))

        def fill_ercp_queries() -> None:
            fill_queries()
            self._subtract_depths(batch)

        return fill_ercp_queries if self.name == "ercp" else fill_queries

    def sum_depths(self, codes: Codes) -> np.ndarray:
        """Return the total leaf depth of each code over all trees."""
        return self._compute_leaf_depths(codes).sum(axis=1, dtype=self.sum_dtype)

    def _list_arguments(self, codes: Codes, batch: QueryBatch) -> tuple[object, ...]:
        tables = batch.tables.reshape(*batch.tables.shape[:2], 32).view(np.uint64)
        return (
            codes,
            self._last_byte_mask,
            self._tables,
            self._table_offsets,
            self._step_bytes,
            tables,
            batch.repeated_bytes,
        )

    def _subtract_depths(self, batch: QueryBatch) -> None:
        """The tables of `ercp` assume paths of full depth, so subtract the levels below each query's leaves."""
        depths = self._compute_leaf_depths(batch.repeated_bytes.astype(np.uint8))
        depths.sum(axis=1, dtype=np.int64, out=batch.biases)
        tables_by_tree = batch.tables.reshape(*depths.shape, -1)
        tables_by_tree -= np.minimum(tables_by_tree, 2 * (self._depth - depths[:, :, None]))

    def _build_tables(self, bit_offset: int) -> np.ndarray:
        """Build uint8[query byte, nibble, stored nibble value] for a byte that starts `bit_offset` bits into a tree."""
        levels = bit_offset + np.arange(8).reshape(2, 1, 4)
        nibble_bits = np.arange(16)[:, None] >> np.arange(3, -1, -1) & 1
        differs = nibble_bits * ((levels >= 0) & (levels < self._depth))  # [nibble, XOR of the two values, bit]
        costs = (differs * (2 * (self._depth - levels) if self.name == "ercp" else 1)).max(axis=2)
        query_nibbles = np.stack(np.divmod(np.arange(256), 16), axis=1)
        return costs[np.arange(2)[:, None], query_nibbles[:, :, None] ^ np.arange(16)].astype(np.uint8)


@bare_kernel
def _fill_queries(
    codes: Codes,
    last_byte_mask: int,
    all_tables: np.ndarray,
    table_offsets: np.ndarray,
    step_bytes: np.ndarray,
    tables: np.ndarray,
    repeated_bytes: np.ndarray,
) -> None:
    """Clear the padding bits of `codes`, and fill two arrays of a `QueryBatch`. A step's tables are four uint64."""
    for query in range(len(codes)):
        codes[query, -1] &= last_byte_mask
        for byte in range(codes.shape[1]):
            repeated_bytes[query, byte] = codes[query, byte] * _EIGHT_COPIES
        for step in range(len(step_bytes)):
            table = np.uint64(table_offsets[step] + codes[query, step_bytes[step]])
            for word in range(4):
                tables[query, step, word] = all_tables[table, word]
