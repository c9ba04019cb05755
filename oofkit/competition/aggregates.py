"""Choose and compute statistics of the side rows that each row may see.

No statistic reads a label. Side rows are sorted by key and time, so a row sees one range of them.
Floating-point sums restart with each key, so no later row affects even the rounding of a range.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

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
# With cutoffs, a rare level mostly identifies a key or a period. Hundreds of them slow every model,
# and improved no cross-validated score of four tables.
MAX_LEVEL_COUNT_WITH_CUTOFFS = 100
MIN_KEYS_PER_TIME = 5  # So many keys do not agree at every time by chance.
# Many rows may share a longer range, whose cost would then be quadratic without running values.
MAX_DIRECT_ROWS = 256
_RUNNING_METHODS: dict[np.ufunc, str] = {np.add: "cumsum", np.maximum: "cummax"}
NUMBERED_PATTERN = r"^\D*(\d+)$"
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
    """The side rows that each of some rows may see. Rows with equal keys and cutoffs count once.

    Parameters
    ----------
    side_keys : ndarray of shape (side rows,)
        Key codes, with -1 for a row that is never seen.
    side_times : ndarray of shape (side rows,) or None
        The order of a key's rows. Without it, no statistic depends on their order.
    keys : ndarray of shape (rows,)
        Key codes, with -1 for a row that sees nothing.
    cutoffs : ndarray of shape (rows,) or None
        A row sees only the side rows whose time is earlier.
    """

    def __init__(
        self, side_keys: Array, side_times: Any, keys: Array, cutoffs: Array | None
    ) -> None:
        limits = _pair(keys, np.inf)
        if cutoffs is not None:
            side_keys = np.where(np.isnan(side_times), -1, side_keys)
            limits = np.where(np.isnan(cutoffs), -1, _pair(keys, cutoffs))
        limits, self.inverse_indices = np.unique_inverse(limits)
        self.keys = limits.real.astype(int)
        self.cutoffs = None if cutoffs is None else limits.imag
        # Once the rows are grouped by key, the sort by time stays within the CPU cache.
        rows, sorted_keys = _sort_codes(side_keys)
        times = 0 if side_times is None else np.fmax(side_times[rows], -np.inf)
        positions = _pair(sorted_keys, times)
        order = positions.argsort(kind="stable")
        self._positions = positions[order]
        self.rows = rows[order]
        self.side_keys = sorted_keys
        self.times = None if side_times is None else side_times[self.rows]
        self.starts = sorted_keys.searchsorted(self.keys)
        self.stops = self._positions.searchsorted(limits)

    def get_starts(self, recent_rows: int = 0, window: float = 0) -> Array:
        """Return the index of each row's first side row, within the limits that are not 0."""
        if recent_rows:
            return np.maximum(self.starts, self.stops - recent_rows)
        if not window or self.cutoffs is None:
            return self.starts
        return self._positions.searchsorted(_pair(self.keys, self.cutoffs - window))

    def select(self, indices: Array, starts: Array) -> Self:
        """Return the history of the side rows at ascending `indices`, from each row's `starts`."""
        selected = copy(self)
        selected.rows = self.rows[indices]
        selected.side_keys = self.side_keys[indices]
        selected.times = None if self.times is None else self.times[indices]
        selected.starts = indices.searchsorted(starts)
        selected.stops = indices.searchsorted(self.stops)
        return selected

    def take(self, values: Array, indices: Array, default: Any = np.nan) -> Array:
        """Return `values` at each row's index, or `default` if that is outside the row's range."""
        is_seen = (indices >= self.starts) & (indices < self.stops)
        return np.where(is_seen, _take_clipped(values, indices), default)

    def subtract_first(self, values: Any) -> Array:
        """Return differences from each key's first value, whose squares lose no precision, or 0."""
        first_values = pd.Series(values).groupby(self.side_keys).transform("first")
        return np.nan_to_num(values - first_values.to_numpy())


def _pair(keys: Array, times: Array | float) -> Array:
    """Return complex numbers, which NumPy sorts and searches by key and then by time."""
    pairs = keys.astype(complex)
    pairs.imag = times
    return pairs


def _sort_codes(codes: Array) -> tuple[Array, Array]:
    """Return the indices of the codes other than -1, in stable order, and those codes."""
    indices = np.flatnonzero(codes >= 0)
    # NumPy's SIMD sort is several times faster than its stable argsort.
    sorted_codes, indices = np.divmod(np.sort(codes[indices] * len(codes) + indices), len(codes))
    return indices, sorted_codes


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
        """The finite values, or the number in each string such as `grade 3`, or else NaN."""
        if self._values.dtype.kind == "O":
            codes, levels = self.encoding
            numbers = levels.astype("str").str.extract(NUMBERED_PATTERN, expand=False)
            return np.r_[numbers.astype(float), np.nan][codes]
        numbers = self._values.array.take(self._history.rows).to_numpy(float, na_value=np.nan)
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @cached_property
    def encoding(self) -> tuple[Array, pd.Index]:
        codes, levels = pd.factorize(self._values)
        return codes[self._history.rows], levels

    @cached_property
    def _rows_by_level(self) -> tuple[Array, Array]:
        return _sort_codes(self.encoding[0])

    @cached_property
    def is_first_occurrence(self) -> Array:
        rows, codes = self._rows_by_level
        keys = self._history.side_keys[rows]
        is_first = np.zeros(len(self._history.rows), bool)
        is_first[rows] = (np.diff(codes, prepend=-1) != 0) | (np.diff(keys, prepend=-1) != 0)
        return is_first

    @cached_property
    def _is_valid(self) -> Array:
        return self.encoding[0] >= 0 if self._values.dtype.kind == "O" else ~np.isnan(self.numbers)

    @cached_property
    def _valid_counts(self) -> Array:
        """The number of values before each index."""
        return np.r_[0, self._is_valid.cumsum()]

    @cached_property
    def _summands(self) -> Array:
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

        def reduce(values: Array, operation: np.ufunc = np.add) -> Array:
            return _reduce_ranges(operation, values, history.side_keys, starts, history.stops)

        def sum_products(first: Array, second: Array) -> Array:
            """Return the sum of the products of the deviations from each range's means."""
            return reduce(first * second) - reduce(first) * reduce(second) / counts

        match statistic:
            case "sum":
                return reduce(self._summands)
            case "mean":
                return reduce(self._summands) / counts
            case "missing fraction":
                return 1 - counts / (history.stops - starts)
            case "min" | "max":
                sign = 1 if statistic == "max" else -1
                maxima = reduce(np.fmax(sign * self.numbers, -np.inf), np.maximum)
                return np.where(counts, sign * maxima, np.nan)
            case "std":
                squares = sum_products(self._deviations, self._deviations)
                return np.sqrt(np.maximum(squares, 0) / (counts - 1))
            case "trend":  # The least-squares slope over time.
                elapsed = history.subtract_first(history.times) * self._is_valid
                squares = sum_products(elapsed, elapsed)
                slopes = sum_products(elapsed, self._deviations) / squares
                # Equal times leave only a rounding error as their variance.
                return np.where(squares > 1e-12 * reduce(elapsed**2), slopes, np.nan)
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

    def find_level(self, level: Any) -> Array:
        """Return the indices of the history's side rows that have `level`."""
        rows, codes = self._rows_by_level
        (code,) = self.encoding[1].get_indexer([level])
        return rows[slice(*codes.searchsorted([code, code + 1]))]


def compute_aggregates(
    aggregates: Sequence[Aggregate], history: History, values: pd.DataFrame
) -> dict[Aggregate, pd.Series]:
    """Return a column for each of `aggregates`: float32 numbers, or strings."""
    results = {}
    # In the sorted order, only the caches of one column are in memory at a time.
    get_column = lru_cache(1)(lambda name: _Column(history, values[name]))
    for aggregate in sorted(aggregates, key=lambda item: (item.category, item.column)):
        starts = history.get_starts(aggregate.recent_rows, aggregate.window)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            if aggregate.category:
                indices = get_column(aggregate.category).find_level(aggregate.level)
                level = history.select(indices, starts)
                result = level.stops - level.starts
                if aggregate.column:
                    column = _Column(level, values[aggregate.column])
                    result = column.compute(aggregate.statistic, level.starts)
                elif aggregate.statistic == "fraction":
                    result = result / (history.stops - starts)
            elif aggregate.column:
                result = get_column(aggregate.column).compute(aggregate.statistic, starts)
            else:
                result = _compute_row_statistic(aggregate.statistic, history, starts)
            if isinstance(result, np.ndarray):
                result = result.astype(np.float32)
                result[np.isinf(result)] = np.nan
        results[aggregate] = pd.Series(result[history.inverse_indices], copy=False)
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
    max_rows = int((history.stops - history.starts).max(initial=0))
    if max_rows <= 1:
        timing = [Aggregate("count"), Aggregate("{unit} since last")]
        last = [Aggregate("last", name) for name in map(str, values)]
        return [] if history.cutoffs is None else timing + last
    roles = _find_roles(history, values)
    recent_counts = [n for n in RECENT_ROW_COUNTS if n < max_rows and history.times is not None]
    windows = _choose_windows(history, WINDOW_DAYS if has_dates else WINDOW_STEPS)
    general = list(_list_general(history, roles, recent_counts, windows))
    # Levels get at least a quarter, since in some tables they hold all the signal.
    level_count = max(max_count - len(general), max_count // 4)
    if history.cutoffs is not None:
        level_count = min(level_count, MAX_LEVEL_COUNT_WITH_CUTOFFS)
    by_level = _choose_by_level(history, roles, recent_counts, level_count)
    return general[: max_count - len(by_level)] + by_level


@dataclass(frozen=True)
class _Roles:
    """The names of a side table's columns, by the statistics that suit them.

    Attributes
    ----------
    incomplete : list of str
        The `numbers` that have missing values.
    categories : dict of str to DataFrame
        The results of `_Column.count_levels`.
    numbered : list of str
        The `categories` whose levels all end in a number, by which similar ones may be ordered.
    shared : list of str
        The columns that are equal for all keys at each time, such as a year.
    """

    numbers: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    categories: dict[str, pd.DataFrame] = field(default_factory=dict)
    numbered: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)


def _find_roles(history: History, values: pd.DataFrame) -> _Roles:
    bounds = np.bincount(history.starts, minlength=len(history.rows) + 1)
    bounds -= np.bincount(history.stops, minlength=len(bounds))
    is_seen = bounds.cumsum()[:-1] > 0
    roles = _Roles(shared=_list_shared_columns(history, values, is_seen))
    encodings = set()
    for name in [str(name) for name in values if name not in roles.shared]:
        column = _Column(history, values[name])
        if not column.is_category:
            roles.numbers.append(name)
            if np.isnan(column.numbers[is_seen]).any():
                roles.incomplete.append(name)
            continue
        codes, levels = column.encoding
        digest = digest_bytes(codes.data)  # An id and its name have the same codes.
        # A column that differs in every row identifies rows, and would reveal their order.
        if len(levels) < max(values[name].count(), 2) and digest not in encodings:
            encodings.add(digest)
            roles.categories[name] = counts = column.count_levels(is_seen)
            # The number of a level that few keys share, such as an order, is a row counter.
            is_common = counts.key_count.mean() >= MIN_LEVEL_SUPPORT
            is_text = values[name].dtype.kind == "O"
            if is_common and is_text and levels.astype("str").str.match(NUMBERED_PATTERN).all():
                roles.numbered.append(name)
    return roles


def _list_shared_columns(history: History, values: pd.DataFrame, is_seen: Array) -> list[str]:
    """Return the columns that the time determines. Their statistics would only date a row."""
    if history.cutoffs is None or history.times is None:
        return []
    times = history.times[is_seen]
    pair_count = np.count_nonzero(np.diff(_pair(history.side_keys[is_seen], times)))
    # A time that belongs to one key, such as an order's, also determines that key's own values.
    if pair_count < MIN_KEYS_PER_TIME * len(np.unique(times)):
        return []
    rows = history.rows[is_seen]
    time_codes = pd.factorize(times)[0]
    example_rows = np.empty(time_codes.max() + 1, int)
    example_rows[time_codes] = rows
    peer_rows = example_rows[time_codes]
    return [
        str(name)
        for name, column in values.items()
        if column.array.take(rows).equals(column.array.take(peer_rows))
    ]


def _choose_by_level(
    history: History, roles: _Roles, recent_counts: list[int], count: int
) -> list[Aggregate]:
    """Return up to `count` aggregates of single levels."""
    sums = [Aggregate("sum", number) for number in roles.numbers]
    shares = [Aggregate("fraction", recent_rows=rows) for rows in (*recent_counts[1:], 0)]
    # A single number may be a different measurement for each level, such as a named test's result.
    statistics = ("mean", "last") if history.times is not None else ("mean",)
    is_single = len(sums) == 1
    details = [replace(sums[0], statistic=name) for name in statistics] if is_single else []
    priorities = {}
    for name, counts in roles.categories.items():
        if counts.row_count.equals(counts.key_count):  # A level's sums are then its values.
            variants = sums or [Aggregate("count")]
        elif history.cutoffs is None:
            variants = [Aggregate("count"), *details, *shares, *sums]
        else:
            # Counts and sums grow over time, so that test's are larger than any in train. The sums
            # of several numbers would mostly repeat the count.
            variants = [*shares, Aggregate("count"), *details, *(sums if is_single else ())]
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
    history: History, roles: _Roles, recent_counts: list[int], windows: list[float]
) -> Iterator[Aggregate]:
    """Yield the aggregates that involve no level."""
    numbers = roles.numbers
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
        yield from (
            Aggregate("last", name) for name in (*numbers, *roles.categories, *roles.shared)
        )
    yield from (Aggregate("distinct count", name) for name in roles.categories)
    for statistic in ("mean", "max", "min", "std"):
        yield from (Aggregate(statistic, name) for name in roles.numbered)
    for rows in recent_counts:
        yield from (Aggregate("mean", name, rows) for name in numbers)
    for rows in (*recent_counts[1:], 0):
        yield from (Aggregate("missing fraction", name, rows) for name in roles.incomplete)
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
