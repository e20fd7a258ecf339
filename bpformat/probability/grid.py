"""The precision of a binned column: the values that sampling can return within a range.

A grid numbers its points in increasing order, so that a range of values is a half-open range of positions. Scalar
bounds and positions are stored in `Numbers` arrays, because a bound can lie outside the range of the column's type.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bpformat._utils.validation import is_integer_in_range
from bpformat.errors import check_integrity
from bpformat.tables.arrays import from_numpy, get_storage_dtype, get_values
from bpformat.tables.field import TIME_UNITS, Field
from bpformat.typing import Record

type Numbers = np.ndarray
"""float64 for a floating-point column. Otherwise Python objects, which compare exactly and do not overflow."""
type Side = Literal["left", "right"]
type RandomBits = NDArray[np.uint64]

_MAX_NUMBER_STEP = 10**18
_MAX_DECIMALS = 22  # Higher powers of ten are inexact in float64.


@dataclass(frozen=True)
class Grid:
    """The integers or ticks `origin + position * step`."""

    field: Field
    step: int = 1
    origin: int = 0

    @property
    def dtype(self) -> np.dtype:
        return get_storage_dtype(self.field.arrow_type)

    def find_positions(self, bounds: Numbers, side: Side) -> Numbers:
        """Return the position of the first point that is at least (left) or greater than (right) each finite bound."""
        first_integers = [math.ceil(bound) if side == "left" else math.floor(bound) + 1 for bound in bounds]
        return -((self.origin - np.array(first_integers, object)) // self.step)

    def draw_values(self, starts: Numbers, stops: Numbers, range_indices: np.ndarray, bits: RandomBits) -> np.ndarray:
        """Draw a value uniformly from each of the nonempty ranges of positions that `range_indices` selects."""
        first, sizes = _wrap_integers(starts), _wrap_integers(np.minimum((stops - starts).astype(object), 2**64 - 1))
        return self._convert_positions((first[range_indices] + bits % sizes[range_indices]).view(np.int64))

    def to_record(self) -> Record:
        return {"step": self.step, "origin": self.origin}

    def _convert_positions(self, positions: NDArray[np.int64]) -> np.ndarray:
        return (positions * self.step + self.origin).astype(self.dtype)


@dataclass(frozen=True)
class LocalGrid(Grid):
    """A grid in the wall-clock time of a zone, on which daily values keep their time of day all year."""

    def find_positions(self, bounds: Numbers, side: Side) -> Numbers:
        ticks = np.array(bounds.tolist(), np.int64)
        # The wall clock is not monotonic, so it gives only the nearest point.
        nearest = (_to_local_ticks(self.field, ticks) - self.origin + self.step // 2) // self.step
        return _adjust_positions(nearest, self._convert_positions(nearest), ticks, side).astype(object)

    def to_record(self) -> Record:
        return super().to_record() | {"local": True}

    def _convert_positions(self, positions: NDArray[np.int64]) -> np.ndarray:
        naive_type = Field(self.field.name, "timestamp", self.field.unit).arrow_type
        local_times = from_numpy(super()._convert_positions(positions), type=naive_type)
        options = pc.AssumeTimezoneOptions(self.field.zone, ambiguous="earliest", nonexistent="latest")
        return get_values(pc.call_function("assume_timezone", [local_times], options))


@dataclass(frozen=True)
class DecimalGrid(Grid):
    """The floats nearest to `position * step / 10**decimals`."""

    decimals: int = 0

    def find_positions(self, bounds: Numbers, side: Side) -> Numbers:
        nearest = np.rint(bounds * 10.0**self.decimals / self.step).astype(np.int64)
        return _adjust_positions(nearest, self._convert_positions(nearest), bounds, side)

    def to_record(self) -> Record:
        return {"step": self.step, "decimals": self.decimals}

    def _convert_positions(self, positions: NDArray[np.int64]) -> np.ndarray:
        return (positions * float(self.step) / 10.0**self.decimals).astype(self.dtype)


@dataclass(frozen=True)
class ContinuousGrid(Grid):
    """Every float of the column's type. A value is its own position."""

    def find_positions(self, bounds: Numbers, side: Side) -> Numbers:
        nearest = bounds.astype(self.dtype)
        is_below = nearest < bounds if side == "left" else nearest <= bounds
        return np.where(is_below, np.nextafter(nearest, np.finfo(self.dtype).max), nearest).astype(float)

    def draw_values(self, starts: Numbers, stops: Numbers, range_indices: np.ndarray, bits: RandomBits) -> np.ndarray:
        starts, stops, fractions = starts[range_indices], stops[range_indices], to_fractions(bits)
        values = (starts * (1 - fractions) + stops * fractions).astype(self.dtype)
        return np.where((starts <= values) & (values < stops), values, starts).astype(self.dtype)

    def to_record(self) -> Record:
        return {"step": 0}


def infer_grid(field: Field, values: np.ndarray) -> Grid:
    """Return the coarsest grid that contains the finite, increasing `values` and whose step divides a round number."""
    if values.dtype.kind == "f":
        return _infer_float_grid(field, values)
    if not field.is_time:
        return Grid(field, math.gcd(_MAX_NUMBER_STEP, *values.tolist()))

    def find_step_and_origin(ticks: np.ndarray) -> tuple[int, int]:
        step = math.gcd(7 * ticks_per_day, *np.diff(ticks.astype(object)))
        return step, int(ticks[0]) % step

    ticks_per_day = 1 if field.type == "date" else 86_400 * 1000 ** TIME_UNITS.index(field.unit or "us")
    grid = Grid(field, *find_step_and_origin(values))
    if field.zone:
        local_grid = LocalGrid(field, *find_step_and_origin(_to_local_ticks(field, values)))
        if local_grid.step > max(grid.step, ticks_per_day // 24):
            return local_grid
    return grid


def parse_grid(field: Field, record: Record, max_magnitude: float) -> Grid:
    """Validate and decode the result of `Grid.to_record`. `max_magnitude` is that of the ranges to be sampled."""
    reason = f"the grid of column {field.name!r} is malformed"
    step, origin, decimals = record.get("step"), record.get("origin"), record.get("decimals")
    is_float = pa.types.is_floating(field.arrow_type)
    check_integrity(is_integer_in_range(step, 0 if is_float else 1, _MAX_NUMBER_STEP), reason)
    if is_float and record["step"] == 0:
        return ContinuousGrid(field)
    if is_float:
        check_integrity(is_integer_in_range(decimals, 0, _MAX_DECIMALS), reason)
        check_integrity(max_magnitude * 10.0 ** record["decimals"] <= 2**53, reason)
        return DecimalGrid(field, record["step"], decimals=record["decimals"])
    check_integrity(is_integer_in_range(origin, 0, record["step"] - 1), reason)
    check_integrity("local" not in record or (record["local"] is True and field.zone), reason)
    return (LocalGrid if "local" in record else Grid)(field, record["step"], record["origin"])


def to_numbers(values: np.ndarray) -> Numbers:
    return values.astype(float if values.dtype.kind == "f" else object)


def to_fractions(bits: RandomBits) -> NDArray[np.float64]:
    """Convert random bits to uniform numbers in [0, 1)."""
    return (bits >> 11) * 2.0**-53


def _infer_float_grid(field: Field, values: np.ndarray) -> Grid:
    # Every float is near some decimal with as many digits as its type has, so such a match means nothing.
    max_integer, magnitude = 2.0 ** np.finfo(values.dtype).nmant, float(np.abs(values).max())
    for decimals in range(_MAX_DECIMALS + 1):
        if magnitude * 10.0**decimals > max_integer:
            break
        for subset in (values[:8], values):  # The first few values reject most candidates.
            integers = np.rint(subset.astype(float) * 10.0**decimals)
            if not np.array_equal((integers / 10.0**decimals).astype(values.dtype), subset):
                break
        else:
            step = math.gcd(_MAX_NUMBER_STEP, int(np.gcd.reduce(integers.astype(np.int64))))
            return DecimalGrid(field, step, decimals=decimals)
    return ContinuousGrid(field)


def _adjust_positions(nearest: np.ndarray, points: np.ndarray, bounds: np.ndarray, side: Side) -> np.ndarray:
    return nearest + (points < bounds if side == "left" else points <= bounds)


def _to_local_ticks(field: Field, ticks: np.ndarray) -> np.ndarray:
    return get_values(pc.call_function("local_timestamp", [from_numpy(ticks, type=field.arrow_type)]))


def _wrap_integers(integers: Numbers) -> NDArray[np.uint64]:
    """Reduce modulo 2**64, in which arithmetic on both signed and unsigned integers is exact."""
    return (integers % 2**64 if integers.dtype == object else integers).astype(np.uint64)
