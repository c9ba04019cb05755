"""Choose and compute statistics of the side rows that each row may see.

No statistic reads a label. Side rows are sorted by key and time, so a row sees one range of them.
Floating-point sums restart with each key, so no later row affects even the rounding of a range.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from oofkit.arrays import Array
from oofkit.competition.profiles import has_id_name
from oofkit.hashing import digest_bytes

RECENT_ROW_COUNTS = (3, 10, 30)  # About three times apart, since closer ones say the same.
WINDOW_DAYS = (1 / 24, 1, 7, 30, 90, 365, 1825)
WINDOW_STEPS = tuple(4**power for power in range(16))
MAX_WINDOW_COUNT = 3
# A longer window holds nearly all of a history, and repeats the statistics that have no window.
MAX_WINDOW_FRACTION = 0.8
MIN_LEVEL_SUPPORT = 5  # A rarer level can fill no leaf of a tree.
# Many rows may share a longer range, whose cost would then be quadratic without running values.
MAX_DIRECT_ROWS = 256
_RUNNING_METHODS: dict[np.ufunc, str] = {
    np.add: "cumsum",
    np.minimum: "cummin",
    np.maximum: "cummax",
}
QUANTILES = {"q25": 0.25, "median": 0.5, "q75": 0.75}


@dataclass(frozen=True)
class Aggregate:
    """One statistic of a column, or of the rows themselves if `column` is empty.

    Attributes
    ----------
    recent_rows : int
        If not 0, only that many of the latest rows count.
    window : float
        If not 0, only the rows within that time before the cutoff count.
    category : str
        If not empty, only the rows in which that column is `level` count.
    """

    statistic: str
    column: str = ""
    recent_rows: int = 0
    window: float = 0
    category: str = ""
    level: Any = None

    def get_name(self, time_unit: str) -> str:
        """Return a name such as `amount mean, last 30 days`."""
        name = f"{self.column} {self.statistic}".strip().replace("{unit}", time_unit)
        if self.category:
            level = f"{self.level:.15g}" if isinstance(self.level, float) else self.level
            name += f" of {self.category}={level}"
        if self.recent_rows:
            name += f", last {self.recent_rows} rows"
        return name + (f", last {self.window:.4g} {time_unit}" if self.window else "")


class History:
    """The side rows that each of some rows may see.

    Parameters
    ----------
    side_keys : ndarray of shape (side rows,)
        Key codes, with -1 for a row that is never seen.
    side_times : ndarray of shape (side rows,) or None
        The order of a key's rows. Without it, no statistic depends on their order.
    keys : ndarray of shape (rows,)
        Key codes, in ascending order, with -1 for a row that sees nothing.
    cutoffs : ndarray of shape (rows,) or None
        A row sees only the side rows whose time is earlier. They ascend within a key.
    """

    def __init__(
        self, side_keys: Array, side_times: Array | None, keys: Array, cutoffs: Array | None
    ) -> None:
        self.cutoffs = cutoffs
        self.keys = keys
        if cutoffs is not None and side_times is not None:
            side_keys = np.where(np.isnan(side_times), -1, side_keys)
            self.keys = np.where(np.isnan(cutoffs), -1, keys)
        rows = np.flatnonzero(side_keys >= 0)
        self._distinct_times = np.zeros(1)
        ranks: Any = 0
        if side_times is not None:
            known_times = np.where(np.isnan(side_times), -np.inf, side_times)[rows]
            ranks, self._distinct_times = pd.factorize(known_times, sort=True)
        self._stride = len(self._distinct_times) + 1
        positions = side_keys[rows] * self._stride + ranks
        order = positions.argsort(kind="stable")
        self._positions = positions[order]
        self.rows = rows[order]
        self.side_keys = side_keys[self.rows]
        self.times = None if side_times is None else side_times[self.rows]
        self.starts = self._search(-np.inf)
        self.stops = self._search(np.inf if cutoffs is None else cutoffs)

    def get_starts(self, recent_rows: int = 0, window: float = 0) -> Array:
        """Return the index of each row's first side row, within the limits that are not 0."""
        if recent_rows:
            return np.maximum(self.starts, self.stops - recent_rows)
        if not window or self.cutoffs is None:
            return self.starts
        return self._search(self.cutoffs - window)

    def take(self, values: Array, indices: Array, default: Any = np.nan) -> Array:
        """Return `values` at each row's index, or `default` if that is outside the row's range."""
        is_seen = (indices >= self.starts) & (indices < self.stops)
        return np.where(is_seen, _take_clipped(values, indices), default)

    def reduce(self, values: Array, starts: Array, operation: np.ufunc = np.add) -> Array:
        """Return the sum of `values` in each range from `starts`, or an extreme of a whole one."""
        return _reduce_ranges(operation, values, self.side_keys, starts, self.stops)

    def subtract_first(self, values: Any) -> Array:
        """Return differences from each key's first value, whose squares lose no precision, or 0."""
        first_values = pd.Series(values).groupby(self.side_keys).transform("first")
        return np.nan_to_num(values - first_values.to_numpy())

    def _search(self, times: Array | float) -> Array:
        ranks = self._distinct_times.searchsorted(times)
        return self._positions.searchsorted(self.keys * self._stride + ranks)


def _reduce_ranges(
    operation: np.ufunc, values: Array, keys: Array, starts: Array, stops: Array
) -> Array:
    """Reduce ascending ranges of `values`, each within one key. An empty one gives 0."""
    results = np.zeros(len(starts))
    is_long = stops - starts > MAX_DIRECT_ROWS
    is_short = (stops > starts) & ~is_long
    if is_short.any():
        bounds = np.column_stack([starts[is_short], stops[is_short]]).ravel()
        results[is_short] = operation.reduceat(np.append(values, 0), bounds)[::2]
    if is_long.any():
        running = pd.Series(values).groupby(keys).transform(_RUNNING_METHODS[operation]).to_numpy()
        starts = starts[is_long]
        is_inside = (starts > 0) & (keys[starts - 1] == keys[starts])
        results[is_long] = running[stops[is_long] - 1] - np.where(is_inside, running[starts - 1], 0)
    return results


def _take_clipped(values: Array, indices: Array) -> Array:
    return values.take(indices, mode="clip") if len(values) else np.zeros(len(indices), int)


class _Column:
    """A column in the order of a `History`. It caches what several statistics share."""

    def __init__(self, history: History, values: pd.Series) -> None:
        self._history = history
        self._values = values

    @cached_property
    def numbers(self) -> Array:
        numbers = self._values.to_numpy(float, na_value=np.nan)[self._history.rows]
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @cached_property
    def encoding(self) -> tuple[Array, pd.Index]:
        codes, levels = pd.factorize(self._values)
        return codes.astype(np.int32)[self._history.rows], levels

    @cached_property
    def is_first_occurrence(self) -> Array:
        codes, levels = self.encoding
        pairs = pd.Series(self._history.side_keys * (len(levels) + 1) + codes)
        return ~pairs.duplicated().to_numpy() & (codes >= 0)

    @cached_property
    def _is_valid(self) -> Array:
        return self.encoding[0] >= 0 if self._values.dtype.kind == "O" else ~np.isnan(self.numbers)

    @cached_property
    def _valid_counts(self) -> Array:
        """The number of values before each index."""
        return np.r_[0, self._is_valid.cumsum()]

    @cached_property
    def summands(self) -> Array:
        return np.where(self._is_valid, self.numbers, 0)

    @cached_property
    def _deviations(self) -> Array:
        return self._history.subtract_first(self.numbers)

    @cached_property
    def _quantiles(self) -> pd.DataFrame:
        groups = pd.Series(self.numbers).groupby(self._history.side_keys)
        fractions = list(QUANTILES.values())
        return groups.quantile(fractions).unstack().reindex(self._history.keys, columns=fractions)

    @property
    def is_category(self) -> bool:
        kind = self._values.dtype.kind
        is_id = has_id_name(str(self._values.name)) and kind in "iuf"
        return kind == "O" or (is_id and not (self.numbers % 1 > 0).any())

    def count_levels(self, mask: Array) -> pd.DataFrame:
        """Return each level's numbers of rows and of keys, among the rows in `mask`."""
        codes, levels = self.encoding
        masks = {"row_count": mask & (codes >= 0), "key_count": mask & self.is_first_occurrence}
        counts = {name: np.bincount(codes[m], minlength=len(levels)) for name, m in masks.items()}
        return pd.DataFrame(counts, levels).sort_index()

    def compute(self, statistic: str, starts: Array) -> Any:
        """Return `statistic` for each row of the history."""
        history = self._history
        low, high = self._valid_counts[starts], self._valid_counts[history.stops]
        counts = high - low
        match statistic:
            case "sum":
                return history.reduce(self.summands, starts)
            case "mean":
                return history.reduce(self.summands, starts) / counts
            case "missing fraction":
                return 1 - counts / (history.stops - starts)
            case "min" | "max":
                operation, neutral = (
                    (np.minimum, np.inf) if statistic == "min" else (np.maximum, -np.inf)
                )
                extremes = history.reduce(
                    np.where(self._is_valid, self.numbers, neutral), starts, operation
                )
                return np.where(counts, extremes, np.nan)
            case "std":
                deviations = self._deviations
                squares = self._sum(deviations**2) - self._sum(deviations) ** 2 / counts
                return np.sqrt(np.maximum(squares, 0) / (counts - 1))
            case "trend":
                return self._compute_slopes(counts)
            case "last minus mean":
                return self.compute("last", starts) - self.compute("mean", starts)
            case "first" | "last":
                ranks = low if statistic == "first" else high - 1
                indices = np.where(counts, _take_clipped(np.flatnonzero(self._is_valid), ranks), -1)
                if self._values.dtype.kind != "O":
                    return history.take(self.numbers, indices)
                rows = history.take(history.rows, indices, -1)
                return self._values.array.take(rows, allow_fill=True)
            case "distinct count":
                first_rows = np.flatnonzero(self.is_first_occurrence)
                return first_rows.searchsorted(history.stops) - first_rows.searchsorted(starts)
        return self._quantiles[QUANTILES[statistic]].to_numpy()

    def compute_for_level(
        self, aggregate: Aggregate, starts: Array, weights: _Column | None
    ) -> Array:
        """Return the count or the fraction of the rows with a level, or their sum of `weights`."""
        history = self._history
        codes, levels = self.encoding
        (code,) = levels.get_indexer([aggregate.level])
        rows = np.flatnonzero((codes == code) & (code >= 0))
        low, high = rows.searchsorted(starts), rows.searchsorted(history.stops)
        if weights is None:
            is_count = aggregate.statistic == "count"
            return high - low if is_count else (high - low) / (history.stops - starts)
        return _reduce_ranges(np.add, weights.summands[rows], history.side_keys[rows], low, high)

    def _sum(self, values: Array) -> Array:
        return self._history.reduce(values, self._history.starts)

    def _compute_slopes(self, counts: Array) -> Array:
        """Return the least-squares slope over time."""
        elapsed = self._history.subtract_first(self._history.times) * self._is_valid
        time_sums = self._sum(elapsed)
        squares = self._sum(elapsed**2)
        variances = squares - time_sums**2 / counts
        covariances = self._sum(elapsed * self._deviations)
        covariances -= time_sums * self._sum(self._deviations) / counts
        # Equal times leave only a rounding error as their variance.
        return np.where(variances > 1e-12 * squares, covariances / variances, np.nan)


def compute_aggregates(
    aggregates: Sequence[Aggregate], history: History, values: pd.DataFrame
) -> dict[Aggregate, Any]:
    """Return an array for each of `aggregates`: float32 numbers, or strings."""
    results = {}
    columns: dict[str, _Column] = {}
    # In this order, only the caches of one or two columns are in memory at a time.
    for aggregate in sorted(aggregates, key=lambda item: (item.category, item.column)):
        names = filter(None, (aggregate.category, aggregate.column))
        columns = {name: columns.get(name) or _Column(history, values[name]) for name in names}
        starts = history.get_starts(aggregate.recent_rows, aggregate.window)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            if aggregate.category:
                weights = columns.get(aggregate.column)
                result = columns[aggregate.category].compute_for_level(aggregate, starts, weights)
            elif aggregate.column:
                result = columns[aggregate.column].compute(aggregate.statistic, starts)
            else:
                result = _compute_row_statistic(aggregate.statistic, history, starts)
            if isinstance(result, np.ndarray):
                result = result.astype(np.float32)
                result[np.isinf(result)] = np.nan
        results[aggregate] = result
    return {aggregate: results[aggregate] for aggregate in aggregates}


def _compute_row_statistic(statistic: str, history: History, starts: Array) -> Array:
    counts = history.stops - starts
    if statistic == "count" or history.times is None:
        return counts
    first = history.take(history.times, starts)
    last = history.take(history.times, history.stops - 1)
    end = 0 if history.cutoffs is None else history.cutoffs
    return {
        "{unit} since last": end - last,
        "{unit} since first": end - first,
        "last time": last,
        "{unit} from first to last": last - first,
        "{unit} between rows": (last - first) / (counts - 1),
    }[statistic]


def choose_aggregates(
    history: History, values: pd.DataFrame, *, has_dates: bool, max_count: int
) -> list[Aggregate]:
    """Return up to `max_count` aggregates, the most general ones first.

    Only the side rows that some row of `history` sees are evidence.
    """
    bounds = np.bincount(history.starts, minlength=len(history.rows) + 1)
    bounds -= np.bincount(history.stops, minlength=len(bounds))
    is_seen = bounds.cumsum()[:-1] > 0
    numbers = []
    incomplete_names = []
    categories: dict[str, pd.DataFrame] = {}
    encodings = set()
    for name in map(str, values):
        column = _Column(history, values[name])
        if not column.is_category:
            numbers.append(name)
            incomplete_names += [name] * bool(np.isnan(column.numbers[is_seen]).any())
        # A column that differs in every row identifies rows, and would reveal their order.
        elif len(column.encoding[1]) < max(values[name].count(), 2):
            if (digest := digest_bytes(column.encoding[0].data)) not in encodings:
                categories[name] = column.count_levels(is_seen)
            encodings.add(digest)  # An id and its name have the same levels.
    max_rows = int((history.stops - history.starts).max(initial=0))
    if max_rows <= 1:
        timing = [Aggregate("count"), Aggregate("{unit} since last")]
        last = [Aggregate("last", name) for name in map(str, values)]
        return [] if history.cutoffs is None else timing + last
    recent_counts = [n for n in RECENT_ROW_COUNTS if n < max_rows and history.times is not None]
    windows = _choose_windows(history, WINDOW_DAYS if has_dates else WINDOW_STEPS)
    general = list(
        _list_general(history, numbers, incomplete_names, [*categories], recent_counts, windows)
    )
    # Levels get at least a quarter, since in some tables they hold all the signal.
    level_count = max(max_count - len(general), max_count // 4)
    by_level = _choose_by_level(history, categories, numbers, recent_counts, level_count)
    return general[: max_count - len(by_level)] + by_level


def _choose_by_level(
    history: History,
    categories: dict[str, pd.DataFrame],
    numbers: list[str],
    recent_counts: list[int],
    count: int,
) -> list[Aggregate]:
    """Return up to `count` aggregates of single levels, given the results of `count_levels`."""
    priorities = {}
    for name, counts in categories.items():
        sums = [Aggregate("sum", number) for number in numbers]
        if counts.row_count.equals(counts.key_count):  # A level's sums are then its values.
            variants = sums or [Aggregate("count")]
        else:
            recent = [Aggregate("fraction", recent_rows=rows) for rows in recent_counts[1:2]]
            variants = [*recent, Aggregate("fraction")]
            # With cutoffs, a count grows over time, so that test's are larger than any in train.
            variants.insert(0 if history.cutoffs is None else len(variants), Aggregate("count"))
            variants += sums
        # With cutoffs, the rows of one key differ in their counts.
        support = counts.key_count if history.cutoffs is None else counts.row_count
        row_counts = counts.row_count[support >= MIN_LEVEL_SUPPORT].nlargest(count)
        for level, row_count in row_counts.sort_index().items():
            # Frequent levels precede rare ones, and a level's later variants count for less.
            for rank, variant in enumerate(variants[:count], 1):
                priorities[replace(variant, category=name, level=level)] = -row_count / rank
    chosen = set(sorted(priorities, key=priorities.__getitem__)[:count])
    return [aggregate for aggregate in priorities if aggregate in chosen]


def _choose_windows(history: History, lengths: Sequence[float]) -> list[float]:
    """Return the longest windows that hold a row on average, and clearly less than a history."""
    if history.cutoffs is None:
        return []
    has_rows = history.stops > history.starts
    total_count = (history.stops - history.starts).sum()
    windows = []
    for length in lengths:
        count = (history.stops - history.get_starts(window=length)).sum()
        if count > MAX_WINDOW_FRACTION * total_count:
            break
        windows += [length] * bool(2 * count >= has_rows.sum())
    return windows[-MAX_WINDOW_COUNT:]


def _list_general(
    history: History,
    numbers: list[str],
    incomplete_names: list[str],
    categories: list[str],
    recent_counts: list[int],
    windows: list[float],
) -> Iterator[Aggregate]:
    """Yield the aggregates that involve no level. `incomplete_names` have missing values."""
    is_ordered = history.times is not None
    has_cutoffs = history.cutoffs is not None
    if has_cutoffs:
        yield from map(Aggregate, ("count", "{unit} since last", "{unit} since first"))
        yield from (Aggregate("count", window=window) for window in windows)
        # Without cutoffs, the join itself adds the count and the means.
        yield from (Aggregate("mean", name) for name in numbers)
    elif is_ordered:
        yield from map(Aggregate, ("last time", "{unit} from first to last"))
    if is_ordered:
        yield Aggregate("{unit} between rows")
        yield from (Aggregate("last", name) for name in numbers + categories)
    yield from (Aggregate("distinct count", name) for name in categories)
    for rows in recent_counts:
        yield from (Aggregate("mean", name, rows) for name in numbers)
    for rows in (*recent_counts[1:], 0):
        yield from (Aggregate("missing fraction", name, rows) for name in incomplete_names)
    for window in windows:
        yield from (Aggregate("mean", name, window=window) for name in numbers)
    statistics = ["sum", "max", "min", "std"]
    statistics += ["trend", "last minus mean", "first"] * is_ordered
    # A running quantile would cost more than all other statistics together.
    statistics += [] if has_cutoffs else QUANTILES
    for statistic in statistics:
        yield from (Aggregate(statistic, name) for name in numbers)
    for window in windows:
        yield from (Aggregate("sum", name, window=window) for name in numbers)
