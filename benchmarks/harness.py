"""What the benchmarks share: command timing, Markdown tables and synthetic competitions."""

import contextlib
import shutil
import string
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv

WORK_DIRECTORY = Path(__file__).resolve().parent / "work"
# -P keeps the working directory off sys.path, so the interpreter's own oofkit is measured.
OOFKIT_ARGUMENTS = ("-P", "-m", "oofkit")
MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 0.5
MODEL_FAMILY_COUNT = 8
LEVEL_COUNT = 12
VOCABULARY_SIZE = 20_000


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float
    output: str


def measure_python(*arguments: object) -> Measurement:
    """Run Python. Memory is the peak of its process tree, with shared pages counted once."""
    WORK_DIRECTORY.mkdir(exist_ok=True)
    command = [sys.executable, *map(str, arguments)]
    start_time = time.monotonic()
    peak_bytes = 0
    with (
        (WORK_DIRECTORY / "output.txt").open("w+") as output,
        psutil.Popen(command, stdout=output, stderr=output) as process,
    ):
        while True:
            # Reading the memory maps costs time, so a long command is polled less often.
            elapsed_seconds = time.monotonic() - start_time
            try:
                process.wait(MIN_POLL_SECONDS + min(elapsed_seconds / 40, MAX_POLL_SECONDS))
                break
            except psutil.TimeoutExpired:
                with contextlib.suppress(psutil.Error):
                    tree = (process, *process.children(recursive=True))
                    total_bytes = sum(member.memory_full_info().pss for member in tree)
                    peak_bytes = max(peak_bytes, total_bytes)
        seconds = time.monotonic() - start_time
        output.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(output.read())
        return Measurement(seconds, peak_bytes / 1e9, output.read())


def measure_oofkit(*arguments: object) -> Measurement:
    return measure_python(*OOFKIT_ARGUMENTS, *arguments)


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def make_empty_directory(name: str) -> Path:
    directory = WORK_DIRECTORY / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_sections(*default_names: str, **sections: Callable[[], None]) -> None:
    """Run the sections that the command line names, or else `default_names`, or else all."""
    if unknown_names := set(sys.argv[1:]) - set(sections):
        sys.exit(f"Unknown sections {sorted(unknown_names)}. Choose from {list(sections)}.")
    for name in sys.argv[1:] or default_names or sections:
        sections[name]()


def make_competition(
    row_count: int, column_count: int = 30, class_count: int = 2, target_count: int = 1
) -> Path:
    """Write a competition once. A fifth of its columns are categorical; 0 classes is regression."""
    name = f"table-{row_count}-{column_count}-{class_count}-{target_count}"
    if (WORK_DIRECTORY / name / ".signal.npy").exists():
        return WORK_DIRECTORY / name
    rng = np.random.default_rng(0)
    total_rows = row_count + row_count // 3
    columns = {}
    signal = np.zeros(total_rows)
    levels = pa.array([f"kind{level}" for level in range(LEVEL_COUNT)])
    for index in range(column_count):
        if index % 5 == 4:
            codes = rng.integers(0, LEVEL_COUNT, total_rows)
            columns[f"c{index}"] = levels.take(codes)
            effect = rng.normal(size=LEVEL_COUNT)[codes]
        else:
            values = rng.normal(size=total_rows).round(3)
            columns[f"x{index}"] = values
            effect = np.sin(2 * values) + values * columns["x0"] / 2
        signal += effect / (1 + index / 4)
    targets = {}
    for index in range(target_count):
        y = signal + rng.normal(size=total_rows)
        y = pd.qcut(y, class_count, labels=False) if class_count else y.round(4)
        targets[f"y{index or ''}"] = y
    directory = write_competition(name, columns, targets, row_count)
    np.save(directory / ".signal.npy", signal)
    return directory


def make_panel_competition(series_count: int, day_count: int = 364, horizon: int = 28) -> Path:
    """Write daily series with a level, a weekly season and a trend."""
    rng = np.random.default_rng(0)
    days, series = np.divmod(np.arange((day_count + horizon) * series_count), series_count)
    log_y = rng.normal(4, 1, series_count)[series] + np.sin(days * 2 * np.pi / 7) / 4 + days / 999
    columns = {"date": np.datetime64("2023-01-01") + days, "shop": series}
    targets = {"y": np.exp(rng.normal(log_y, 0.1)).round(2)}
    return write_competition(f"panel-{series_count}", columns, targets, day_count * series_count)


def make_text_competition(row_count: int, word_count: int) -> Path:
    """Write texts of Zipf-distributed words, whose effects sum to a binary target."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list(string.ascii_lowercase), (VOCABULARY_SIZE, 6))
    words = np.array(list(map("".join, letters)))
    codes = rng.zipf(1.2, (row_count + row_count // 3, word_count)) % VOCABULARY_SIZE
    signal = rng.normal(size=VOCABULARY_SIZE)[codes].sum(axis=1)
    columns = {"text": [" ".join(words[row].tolist()) for row in codes]}
    targets = {"y": (signal > np.median(signal)).astype(int)}
    return write_competition(f"text-{row_count}-{word_count}", columns, targets, row_count)


def write_competition(name: str, columns: dict, targets: dict, row_count: int) -> Path:
    """Write the first `row_count` rows as train, and the others as test and the sample."""
    y = targets["y"]
    table = pa.table({"id": np.arange(len(y))} | columns | targets)
    test = table[row_count:].drop_columns(list(targets))
    is_multiclass = y.dtype.kind == "i" and y.max() > 1
    output_names = [f"y_{label}" for label in np.unique(y)] if is_multiclass else targets
    sample = pa.table({"id": test["id"]} | dict.fromkeys(output_names, np.zeros(len(test))))
    directory = make_empty_directory(name)
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    for stem, rows in (("train", table[:row_count]), ("test", test), ("sample_submission", sample)):
        pyarrow.csv.write_csv(rows, directory / f"{stem}.csv", options)
    return directory


def make_external_predictions(
    source: Path, row_count: int, set_count: int, *, are_probabilities: bool
) -> Path:
    """Write prediction sets of a competition's signal plus noise, which a family partly shares."""
    signal = np.load(source / ".signal.npy")
    rng = np.random.default_rng(1)
    family_noise = rng.standard_normal((MODEL_FAMILY_COUNT, len(signal)), np.float32)
    directory = make_empty_directory("sets")
    for index in range(set_count):
        noise = family_noise[index % MODEL_FAMILY_COUNT]
        noise = noise + rng.standard_normal(len(signal), np.float32) / 2
        predictions = (signal + rng.uniform(0.4, 0.8) * noise).astype(np.float32)
        if are_probabilities:
            predictions = 1 / (1 + np.exp(np.median(signal).astype(np.float32) - predictions))
        np.save(directory / f"set{index}_oof.npy", predictions[:row_count])
        np.save(directory / f"set{index}_test.npy", predictions[row_count:])
    return directory
