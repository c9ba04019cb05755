"""Fetch a competition's data and metric, an original dataset, or a notebook's predictions."""

import filecmp
import html
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oofkit import kaggle
from oofkit.competition.files import find_competition_files, open_table
from oofkit.competition.ingestion import ingest_files
from oofkit.competition.readers import TABLE_SUFFIXES, resolve_column_name
from oofkit.competition.settings import Settings, read_settings, write_settings
from oofkit.errors import OofkitError, format_list, make_unknown_name_error
from oofkit.formatting import sanitize_text
from oofkit.hashing import digest_file
from oofkit.metrics import find_metric
from oofkit.paths import SETTINGS_FILENAME, WorkspacePaths

logger = logging.getLogger("oofkit")

MAX_QUOTE_LENGTH = 240  # The sentence or two in which a page names its metric.

_SQUARED_ERROR_RULES = (
    (r"\b(mc)?rmsle\b|root mean squared? log", "rmsle"),
    (r"\b(mc)?rmse\b|root (of )?(the )?mean squared? (error|deviation)", "rmse"),
    (r"\bmse\b|mean squared? error", "mse"),
)
_TOP_K_RULES = ((r"(?:\bmap|mean average precision) (?:@ |at )?(\d+)\b", r"map@\1"),)
# Kaggle's names for metrics with a parameter that the name omits. Each maps to rules of the form
# (pattern in the normalized page, metric name), and the earliest match in the page decides.
_AMBIGUOUS_NAMES = {
    r"mean squared? error|mse": _SQUARED_ERROR_RULES,
    r"(map|mean average precision)( @| at)?( k)?": _TOP_K_RULES,
    r"(cohen (s )?)?kappa( score)?": (
        (r"\bqwk\b|quadratic(ally)? (weighted )?(cohen (s )?)?kappa|quadratic weight", "qwk"),
    ),
    r"f1?( score)?": (
        (r"\bmacro\b", "macro_f1"),
        (r"\bmicro\b", "micro_f1"),
        (r"weighted (average )?f1?\b", "weighted_f1"),
        (r"$", "f1"),
    ),
}
# Pickles are never downloaded.
PREDICTION_SUFFIXES = {*TABLE_SUFFIXES, ".npy"} - {".txt"}
_HOST = r"(?:https?://)?(?:www\.)?kaggle\.com"
_OWNER_AND_SLUG = r"(?P<owner>[\w-]+)/(?P<slug>[\w-]+)"
_DATASET_PATTERNS = (
    rf"{_HOST}/datasets/{_OWNER_AND_SLUG}(?:/(?P<file>[^/?]+\.\w+)|[/?].*)?",
    rf"{_OWNER_AND_SLUG}(?:/(?P<file>[^/]+))?",
)
_NOTEBOOK_PATTERNS = (rf"{_HOST}/code/{_OWNER_AND_SLUG}(?:/\w*)?", _OWNER_AND_SLUG)


def download_competition(slug: str, paths: WorkspacePaths) -> None:
    """Download and extract the data files. If extraction fails, keep the archive.

    The archive is kept beside the workspace directory, which a failed command does not create.
    """
    client = kaggle.KaggleClient(slug)
    parent_directory = paths.root.parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".oofkit-") as directory:
        archive_path = client.download_competition(Path(directory))
        try:
            ingest_files(archive_path, paths)
        except (OofkitError, OSError) as error:
            saved_path = parent_directory / archive_path.name
            if saved_path.exists() and not filecmp.cmp(saved_path, archive_path, shallow=False):
                saved_path = saved_path.with_stem(f"{slug}-{digest_file(archive_path)}")
            archive_path.replace(saved_path)
            raise OofkitError(f"{error} The downloaded archive is kept as {saved_path}.") from None
    logger.info("Downloaded %s.", slug)
    try:
        competition = client.fetch_competition()
    except OofkitError as error:
        logger.warning("%s", error)
        return
    if competition.submissions_disabled:
        logger.warning("Kaggle has disabled submissions to %s.", slug)
    if competition.is_kernels_submissions_only:
        logger.warning("%s accepts notebooks only: use `oofkit submit --notebook`.", slug)


def fetch_metric_name(slug: str, paths: WorkspacePaths | None = None) -> str | None:
    """Return the name of the competition's metric in oofkit, or log why it is undetermined.

    Parameters
    ----------
    slug : str
        The competition.
    paths : WorkspacePaths, optional
        A workspace with the data. Its sample submission gives the K of MAP@K if the page does not.

    Raises
    ------
    OofkitError
        If a request fails.
    """
    client = kaggle.KaggleClient(slug)
    kaggle_name = client.fetch_competition().evaluation_metric or ""
    normalized_name = _normalize_text(kaggle_name)
    rules = next(
        (rules for name, rules in _AMBIGUOUS_NAMES.items() if re.fullmatch(name, normalized_name)),
        None,
    )
    metric_name = None if rules else _find_metric_name(kaggle_name)
    evidence = f"Kaggle gives the metric as {kaggle_name!r}"
    page = "" if metric_name else _fetch_page_text(client)
    if rules and (metric_name := _apply_rules(rules, page)):
        evidence += ", checked against the Evaluation page"
    elif rules is _TOP_K_RULES and paths and (label_count := _count_sample_labels(paths)) > 1:
        metric_name = _find_metric_name(f"map@{label_count}")
        evidence += f" and the sample has {label_count} labels per row"
    if metric_name is None:
        problem = "is ambiguous" if rules else "is not a metric that oofkit knows"
        quote = f" The Evaluation page begins: {page[:MAX_QUOTE_LENGTH]}" if page else ""
        logger.info("%s, which %s.%s", evidence, problem, quote)
        return None
    logger.info("%s, so it is %s. --metric overrides that.", evidence, metric_name)
    if re.match(r"weighted .*error|wmae", normalized_name):
        logger.warning("The metric is weighted. Set `weight` in competition.toml to its column.")
    return metric_name


def _apply_rules(rules: tuple[tuple[str, str], ...], page: str) -> str | None:
    normalized_page = _normalize_text(page)
    matches = [
        (match.start(), match.expand(template))
        for pattern, template in rules
        if (match := re.search(pattern, normalized_page))
    ]
    return _find_metric_name(min(matches)[1]) if matches else None


def _find_metric_name(name: str) -> str | None:
    try:
        return find_metric(name).name
    except OofkitError:
        return None


def _fetch_page_text(client: kaggle.KaggleClient) -> str:
    try:
        markup = client.fetch_evaluation_page()
    except OofkitError as error:
        logger.info("%s", error)
        return ""
    # Link targets are removed: "Mean Squared Error" often links to an article on its root.
    text = html.unescape(re.sub(r"<[^>]*>|\]\([^)]*\)|https?://\S+", " ", markup))
    return " ".join(sanitize_text(text.replace("[", "")).split())


def _normalize_text(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+|@", text.lower()))


def _count_sample_labels(paths: WorkspacePaths) -> int:
    sample = find_competition_files(paths, read_settings(paths)).sample
    if sample is None:
        return 0
    column = sample.columns[-1]
    values = sample.read(string_columns=[column])[column].unique().drop_null().to_pylist()
    return max((len(value.split()) for value in values), default=0)


def download_original(paths: WorkspacePaths) -> None:
    """If the setting `original` names a Kaggle dataset, download its table into the workspace.

    The setting is then replaced by the file's name, so later commands need no network.
    """
    settings = read_settings(paths)
    match = _match_reference(settings.original or "", _DATASET_PATTERNS, paths.data_directory)
    if match is None:
        return
    train_columns = find_competition_files(paths, settings).train.columns
    owner, slug = match.group("owner", "slug")
    reference = f"{owner}/{slug}"
    with tempfile.TemporaryDirectory(dir=paths.root, prefix=".oofkit-") as directory:
        dataset_paths = WorkspacePaths(Path(directory))
        archive_path = kaggle.KaggleClient().download_dataset(owner, slug, Path(directory))
        ingest_files(archive_path, dataset_paths)
        tables = {path.name: path for path in sorted(dataset_paths.data_directory.iterdir())}
        filename = match["file"] or _choose_table(tables, train_columns, reference, settings)
        if filename not in tables:
            raise make_unknown_name_error(f"file in {reference}", filename, tables)
        # The dataset's own name could be mistaken for the competition's train or test file.
        destination = paths.data_directory / f"original{tables[filename].suffix}"
        if destination.exists():
            destination = destination.with_stem(f"original-{digest_file(tables[filename])}")
        tables[filename].replace(destination)
    write_settings(paths, {"original": destination.name})
    logger.info('Downloaded %s/%s, and set original = "%s".', reference, filename, destination.name)


@contextmanager
def fetch_prediction_sources(sources: Iterable[str | Path]) -> Iterator[list[Path]]:
    """Yield a local path for each source. A notebook's output files last until the context ends.

    A source is a path, a notebook's URL, or "owner/notebook" where no directory `owner` exists.
    """
    with tempfile.TemporaryDirectory() as directory:
        local_paths = []
        for source in sources:
            # A command line parser may have converted the URL to a path.
            text = Path(source).as_posix().replace(":/", "://", 1)
            match = _match_reference(text, _NOTEBOOK_PATTERNS, Path())
            if match is None:
                local_paths.append(Path(source))
                continue
            owner, slug = match.group("owner", "slug")
            local_paths.append(Path(directory, owner, slug))
            kaggle.KaggleClient().download_outputs(
                owner, slug, local_paths[-1], PREDICTION_SUFFIXES
            )
        yield local_paths


def _match_reference(text: str, patterns: Iterable[str], directory: Path) -> re.Match[str] | None:
    """Match a reference to Kaggle, unless `text` starts with a subdirectory of `directory`."""
    match = next(filter(None, (re.fullmatch(pattern, text) for pattern in patterns)), None)
    return None if match and (directory / text.partition("/")[0]).exists() else match


def _choose_table(
    tables: dict[str, Path], train_columns: list[str], reference: str, settings: Settings
) -> str:
    """Return the name of the table that has the most columns of train."""
    shared_counts = {}
    for name in (name for name in tables if not name.lower().endswith(".txt")):
        try:
            columns = open_table(tables[name], settings).columns
        except OofkitError as error:
            logger.info("Skipped %s: %s", name, error)
            continue
        shared_counts[name] = sum(bool(resolve_column_name(c, columns)) for c in train_columns)
    max_count = max(shared_counts.values(), default=0)
    if max_count == 0:
        raise OofkitError(
            f"No table of {reference} has a column of train. Check `original` in "
            f"{SETTINGS_FILENAME}."
        )
    names = [name for name, count in shared_counts.items() if count == max_count]
    if len(names) > 1:
        raise OofkitError(
            f"{format_list(names)} of {reference} could each be the original table. Choose with "
            f'original = "{reference}/{names[0]}" in {SETTINGS_FILENAME}.'
        )
    return names[0]
