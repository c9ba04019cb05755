"""The schema of competition.toml, which holds declared and inferred settings."""

import re
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from tomlkit.exceptions import TOMLKitError

from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.file_io import read_json, write_bytes, write_json
from oofkit.paths import SETTINGS_FILENAME, WORKSPACE_FORMAT, WorkspacePaths
from oofkit.tasks import TASKS, SubmissionFormat

MAX_SEED = 2**32 - 1
MAX_FOLD_COUNT = 100
FREQUENCY_PATTERN = r"^(?=.)([1-9]\d*)?(s|min|h|D|W|M|Q|Y)?$"
_TIME_FIELDS = ("horizon", "gap", "frequency", "series")
_INEFFECTIVE_FOLD_FIELDS: dict[str | None, tuple[str, ...]] = {
    "stratified": ("part", *_TIME_FIELDS),
    "plain": ("column", "part", *_TIME_FIELDS),
    "group": ("group_duplicates", *_TIME_FIELDS),
    "time": ("seed", "repeats", "group_duplicates"),
}
_JOIN_PATTERN = re.compile(r"^\s*(?:join\s*=|\[\[join]])", re.MULTILINE)
_HEADER_COMMENT = "# Edit any line. Inferred values are inferred again until you change them.\n"


def _to_string(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


def _to_string_list(value: object) -> object:
    return [str(item) for item in value] if isinstance(value, list) else [_to_string(value)]


type Names = Annotated[list[str], BeforeValidator(_to_string_list)]
type Label = Annotated[str, BeforeValidator(_to_string)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class FoldSettings(_StrictModel):
    """The cross-validation strategy."""

    kind: Literal["stratified", "plain", "group", "time"] | None = Field(
        None, description="How rows are split; inferred if omitted"
    )
    count: int = Field(5, ge=2, le=MAX_FOLD_COUNT, description="The number of folds")
    repeats: int = Field(1, ge=1, le=100, description="Repeat the split with successive seeds")
    shuffle: bool = Field(default=True, description="For all but time folds")
    seed: int = Field(42, ge=0, le=MAX_SEED, description="Seeds the shuffle")
    column: str | None = Field(None, description="Holds the group, the time or the strata")
    part: Literal["whole", "day", "prefix"] = Field(
        "whole", description="Group by the value, its date, or its text before the last `_` or `-`"
    )
    group_duplicates: bool = Field(
        default=False, description="Keep rows with identical features in one fold"
    )
    file: str | None = Field(None, description="A table in `data/` with each training row's fold")
    horizon: int | None = Field(None, ge=1, description="Time steps that each backtest forecasts")
    gap: int = Field(0, ge=0, description="Time steps between the training rows and a fold")
    frequency: str | None = Field(None, description="One time step, such as `1h`, `1D`, `1W`, `1M`")
    series: Names | None = Field(None, description="Columns that identify a series to forecast")
    origin: Literal["shared", "series"] = Field(
        "shared", description="Forecast from train's last step, or from each series' own"
    )
    absent: Literal["unknown", "zero"] = Field(
        "unknown", description="The target of a step for which train has no row of a series"
    )
    max_rows: int | None = Field(
        None, ge=1, description="A forecast reads only as many of train's latest rows"
    )

    def to_toml(self) -> dict[str, Any]:
        """Return the fields to write: those that differ from their defaults, and the count."""
        shown = {"count", "gap"} if self.horizon else {"count"}
        shown |= self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(include=shown)

    @model_validator(mode="after")
    def _reject_ineffective_fields(self) -> Self:
        if self.kind in ("group", "time") and self.column is None:
            raise ValueError(f'folds.kind = "{self.kind}" needs folds.column. Add it.')
        if self.frequency is not None and not re.fullmatch(FREQUENCY_PATTERN, self.frequency):
            raise ValueError(
                "folds.frequency must be a count and one of the units s, min, h, D, W, M, Q and Y, "
                f'as in "2W"; got {self.frequency!r}.'
            )
        ineffective_fields = {
            "without folds.kind": ("column", "part") if self.kind is None else (),
            f'with kind = "{self.kind}"': _INEFFECTIVE_FOLD_FIELDS.get(self.kind, ()),
            "without folds.series": () if self.series else ("origin",),
            "without folds.horizon": () if self.horizon else ("absent", "max_rows"),
            'with origin = "series"': ("absent",) if self.origin == "series" else (),
            "with shuffle = false": () if self.shuffle else ("seed", "repeats"),
            "with folds.file": ("count", "repeats", "shuffle", "seed", "horizon")
            if self.file
            else (),
        }
        changed = self.model_dump(exclude_defaults=True)
        for condition, names in ineffective_fields.items():
            for name in names:
                if name in changed:
                    raise ValueError(
                        f"folds.{name} = {changed[name]!r} has no effect {condition}. Delete it."
                    )
        return self


class JoinSettings(_StrictModel):
    """A side table, its keys and its time."""

    file: str = Field(description="A side table in `data/`")
    test_file: str | None = Field(None, description="The same table for the test rows, if separate")
    on: Names = Field(description="The key columns of train and test")
    file_on: Names = Field([], description="The side table's names for them, if they differ")
    time: Names = Field(
        [], description="A row sees the side rows that are earlier in these; with `[]`, all of them"
    )
    row_time: str | None = Field(None, description="The column with each row's own time")
    order: str | None = Field(None, description="Orders a key's side rows, without a cutoff")
    columns: Names = Field([], description="The side columns to use; by default all")
    aggregates: Literal["all", "mean"] = Field(
        "all", description="`mean` gives only the count and the means, and infers no time"
    )
    join: list[JoinSettings] = Field([], description="Tables that add columns to the side rows")

    @property
    def side_keys(self) -> list[str]:
        """The side table's key columns."""
        return self.file_on or self.on

    @property
    def key_pairs(self) -> list[tuple[str, str]]:
        """Each key column's name in the rows and in the side table."""
        return list(zip(self.on, self.side_keys, strict=True))

    @property
    def filenames(self) -> list[str]:
        """The files that this join and its nested ones read."""
        nested_names = [name for join in self.join for name in join.filenames]
        return [self.file, *filter(None, [self.test_file]), *nested_names]

    @property
    def is_complete(self) -> bool:
        """Whether the settings decide the cutoff, so that none is inferred."""
        return self.aggregates == "mean" or bool(self.model_fields_set & {"time", "order"})

    def to_toml(self) -> dict[str, Any]:
        """Return the fields to write, with a single name in place of a list of one."""
        values = self.model_dump(exclude_defaults=True)
        for name in ("on", "file_on", "time"):
            if len(values.get(name, ())) == 1:
                values[name] = values[name][0]
        if "time" in self.model_fields_set:
            values.setdefault("time", [])
        return values | ({"join": [join.to_toml() for join in self.join]} if self.join else {})

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if not self.on:
            raise ValueError(f"join.on must name at least one column of {self.file}; got [].")
        if len(self.side_keys) != len(self.on):
            raise ValueError(f"join.file_on must be as long as join.on; got {self.file_on}.")
        if self.row_time and not self.time:
            raise ValueError("join.row_time has no effect without join.time. Add or delete one.")
        if self.time and self.order:
            raise ValueError("join.order has no effect with join.time. Delete one.")
        if self.aggregates == "mean" and (self.time or self.order):
            raise ValueError('join.aggregates = "mean" takes no time or order. Delete it.')
        if any(join.time or join.order or join.join for join in self.join):
            raise ValueError(f"a join within that of {self.file} takes no time, order or join.")
        return self


class Settings(_StrictModel):
    """The contents of competition.toml."""

    workspace_format: int = Field(WORKSPACE_FORMAT, description="The version of the stored format")
    slug: str = Field("", description="The competition's name on Kaggle, for submitting")
    recipe: str | None = Field(None, description="A built-in recipe; delete the line to use none")
    metric: str | None = Field(None, description="A metric's name; it is never guessed")
    train: str | None = Field(None, description="The training table in `data/`")
    test: str | None = Field(None, description="The test table")
    sample: str | None = Field(None, description="The sample submission")
    id: str | None = Field(None, description='The id column; with none or `""`, rows are numbered')
    id_from: Names = Field([], description="Columns that make up the sample's id")
    id_separator: str = Field("_", description="The string that joins them")
    target: Names = Field([], description="The column or columns to predict")
    event: str | None = Field(
        None, description="For a time to an event: 1 where it was observed, 0 where censored"
    )
    auxiliary: Names = Field([], description="Columns for a candidate's auxiliary target or subset")
    task: Literal[*TASKS] | None = Field(  # type: ignore[valid-type]
        None, description="Follows from the metric and the target"
    )
    classes: Names = Field([], description="Labels in order; of two, the second is positive")
    positive_class: Label | None = Field(
        None, description="Of two classes, the one whose probability or F1 score is meant"
    )
    format: SubmissionFormat | None = Field(None, description="What the submission holds")
    weight: str | None = Field(None, description="A column of sample weights")
    weight_values: dict[str, float] = Field({}, description="Its values' weights; others weigh 1")
    drop: Names = Field([], description="Columns that no model should see")
    keep: Names = Field([], description="Columns to use although they seem to leak the target")
    categorical: Names = Field([], description="Columns to treat as categories, such as ids")
    text: Names = Field([], description="Columns to treat as free text")
    original: str | None = Field(None, description="The table behind a synthetic competition")
    original_weight: float = Field(1.0, gt=0, description="The weight of its rows in training")
    date_order: Literal["day-first", "month-first"] | None = Field(
        None, description="For dates such as 01/02/2024"
    )
    decimal: Literal[".", ","] | None = Field(None, description="For numbers such as 1,234")
    encoding: str | None = Field(None, description="The text files' encoding, if not UTF-8")
    folds: FoldSettings | None = Field(
        None, description="Chosen once, from how test relates to train"
    )
    join: list[JoinSettings] = Field([], description="Side tables; `[]` joins none")

    @property
    def id_columns(self) -> list[str]:
        """The columns that make up the id, or none if the rows are numbered."""
        return self.id_from or ([self.id] if self.id else [])

    @property
    def side_filenames(self) -> list[str]:
        """The files that the joins read."""
        return list(dict.fromkeys(name for join in self.join for name in join.filenames))

    @property
    def fold_column(self) -> str | None:
        """The column that holds the folds' groups, times or strata."""
        return self.folds.column if self.folds else None

    @property
    def train_columns(self) -> list[str]:
        """The columns that are read from train even if test lacks them."""
        return [name for name in (self.weight, self.fold_column) if name]

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for name, required in (("weight_values", "weight"), ("original_weight", "original")):
            if name in changed and required not in changed:
                raise ValueError(f"{name} has no effect without {required}. Add or delete one.")
        for first, second in (("drop", "keep"), ("categorical", "text")):
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise ValueError(f"{min(both)!r} is in both {first} and {second}. Delete one.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"classes must not repeat a label; got {self.classes}.")
        return self


def read_settings(paths: WorkspacePaths, *, include_inferred: bool = False) -> Settings:
    """Read and validate competition.toml.

    Parameters
    ----------
    paths : WorkspacePaths
        The workspace.
    include_inferred : bool, default=False
        Keep the values that are unchanged since they were inferred. By default they are omitted,
        so that they are inferred again.

    Returns
    -------
    Settings
    """
    values = _read_document(paths).unwrap()
    inferred = {} if include_inferred else read_json(paths.inferred_settings_file, {})
    declared = {
        name: value
        for name, value in values.items()
        if name not in inferred or inferred[name] != value
    }
    return parse_settings(declared)


def parse_settings(values: dict[str, Any]) -> Settings:
    """Validate setting values, and raise `OofkitError` for the first invalid one."""
    try:
        return Settings(**values)
    except ValidationError as error:
        raise _translate_validation_error(error) from None


def write_settings(
    paths: WorkspacePaths, values: dict[str, Any], *, is_inferred: bool = False
) -> None:
    """Update settings in competition.toml, and keep its other lines and comments.

    Parameters
    ----------
    paths : WorkspacePaths
        The workspace.
    values : dict
        New values by setting name. None removes a setting, as does an empty list but for `join`.
    is_inferred : bool, default=False
        Record the values as inferred, so that `read_settings` omits them until they are edited.
    """
    document = _read_document(paths)
    for name, value in values.items():
        if value is None or (value == [] and name != "join"):
            document.pop(name, None)
        elif name not in document or document[name] != value:
            document[name] = _to_inline_item(value)
    previous_inferred = read_json(paths.inferred_settings_file, {})
    if is_inferred:
        inferred = previous_inferred | values
    else:
        inferred = {name: value for name, value in previous_inferred.items() if name not in values}
    if inferred != previous_inferred:
        write_json(paths.inferred_settings_file, inferred)
    if document.as_string() != _read_text(paths):
        write_bytes(paths.settings_file, document.as_string().encode())


def format_joins(joins: list[JoinSettings]) -> str:
    """Return the lines of the setting `join`."""
    return f"join = {_to_inline_item([join.to_toml() for join in joins]).as_string()}"


def _to_inline_item(value: Any, *, is_nested: bool = False) -> Any:
    """Return inline TOML, so that a line appended to the file does not become part of a table."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _to_inline_item(item, is_nested=True) for key, item in value.items()})
        return table
    if not isinstance(value, list):
        return value
    array = tomlkit.array()
    array.extend(map(_to_inline_item, value))
    return array.multiline(not is_nested and any(isinstance(item, dict) for item in value))


def _translate_validation_error(error: ValidationError) -> OofkitError:
    details = error.errors()[0]
    location = [part for part in details["loc"] if isinstance(part, str)]
    name = ".".join(location)
    if details["type"] == "extra_forbidden":
        nested_models: dict[str, type[BaseModel]] = {"folds": FoldSettings, "join": JoinSettings}
        prefix = "".join(f"{part}." for part in location[:-1])
        choices = [
            prefix + field for field in nested_models.get(location[0], Settings).model_fields
        ]
        return make_unknown_name_error(f"{SETTINGS_FILENAME} setting", name, choices)
    if details["type"] == "missing":
        return OofkitError(f"In {SETTINGS_FILENAME}, {name} is required. Add it.")
    if details["type"] == "value_error":
        return OofkitError(f"In {SETTINGS_FILENAME}, {details['ctx']['error']}")
    requirement = details["msg"].removeprefix("Input should be ").partition(", unable")[0]
    if details["type"] in ("model_type", "dict_type"):
        requirement = "a table, written as { key = value }"
    return OofkitError(
        f"In {SETTINGS_FILENAME}, {name} must be {requirement}; got {details['input']!r}."
    )


def _read_text(paths: WorkspacePaths) -> str:
    if not paths.settings_file.exists():
        return f"{_HEADER_COMMENT}workspace_format = {WORKSPACE_FORMAT}\n"
    return paths.settings_file.read_text("utf-8-sig")


def _read_document(paths: WorkspacePaths) -> tomlkit.TOMLDocument:
    try:
        text = _read_text(paths)
        if len(_JOIN_PATTERN.findall(text)) > 1:
            # The user's `join` replaces the inferred one, also if it was added as another line.
            joins = read_json(paths.inferred_settings_file, {}).get("join") or []
            text = text.replace(f"join = {_to_inline_item(joins).as_string()}\n", "", bool(joins))
        return tomlkit.parse(text)
    except (TOMLKitError, UnicodeError) as error:
        raise OofkitError(
            f"{paths.settings_file} is not valid TOML: {error}. Correct that line."
        ) from None
