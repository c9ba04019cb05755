"""Run the time-limited search on packs, and compare its test error with AutoGluon's stored errors.

    python benchmarks/packs.py BENCH_DIRECTORY PACKS_DIRECTORY [NAME...]

BENCH_DIRECTORY holds the pack builder `packs.py` and `autogluon.csv`. PACKS_DIRECTORY holds the
packs that it built.
"""

import runpy
import shutil
import statistics
import sys
from pathlib import Path

import pandas as pd
from harness import Measurement, make_empty_directory, measure_oofkit, print_header, print_row

from oofkit import Workspace

# AutoGluon misses the hour in this pack's timestamps, which alone would dominate the mean.
EXCLUDED_PACKS = {"bikes"}
TIME_LIMIT_FRACTION = 0.25
DEFAULT_TIME_LIMIT_SECONDS = 60


def run_pack(pack: Path, metric: str, time_limit: float) -> tuple[Workspace, Measurement]:
    directory = make_empty_directory(f"packs/{pack.name}")
    shutil.copytree(pack, directory / "files", ignore=shutil.ignore_patterns("solution.*"))
    options = "--dir", directory / "ws", "--metric", metric, "--time", time_limit
    run = measure_oofkit("run", directory / "files", *options)
    (directory / "log.txt").write_text(run.output)
    return Workspace(directory / "ws"), run


def main(bench_directory: Path, packs_directory: Path, names: list[str]) -> None:
    compute_error = runpy.run_path(str(bench_directory / "packs.py"))["error"]
    autogluon = pd.read_csv(bench_directory / "autogluon.csv")
    ratios = []
    print_header(
        "Pack", "Rows", "Metric", "oofkit error", "s", "AutoGluon error", "s", "Ratio",
        "Cross-validated", "Difference in standard errors",
    )  # fmt: skip
    for name in names or sorted(set(autogluon.pack)):
        pack = packs_directory / name
        presets = autogluon[autogluon.pack == name].sort_values("error")
        time_limit = DEFAULT_TIME_LIMIT_SECONDS
        if len(presets):
            time_limit = TIME_LIMIT_FRACTION * presets.limit.max()
        metric = (pack / "metric.txt").read_text().strip()
        workspace, run = run_pack(pack, metric, time_limit)
        error = compute_error(pack, pd.read_csv(workspace.path / "submission.csv", index_col=0))
        cv_score = workspace.pick().record.cv_score
        cv_error = abs(cv_score.perfect - cv_score.value)
        row_count = len(workspace.competition.train)
        # Test is a sample too, so its variance adds to that of the difference.
        standard_error = cv_score.error * (1 + row_count / len(workspace.competition.test)) ** 0.5
        comparison = ["", "", ""]
        for best in presets[:1].itertuples():
            comparison = [f"{best.error:.4g}", best.seconds, f"{error / best.error:.3f}"]
            if name not in EXCLUDED_PACKS:
                ratios.append(error / best.error)
        print_row(
            name, f"{row_count:,}", metric, f"{error:.4g}", f"{run.seconds:.0f}", *comparison,
            f"{cv_error:.4g} ± {cv_score.error:.2g}", f"{(error - cv_error) / standard_error:+.1f}",
        )  # fmt: skip
    if ratios:
        mean = statistics.geometric_mean(ratios)
        win_count = sum(ratio < 1 for ratio in ratios)
        print(f"\nGeometric mean {mean:.3f}; lower on {win_count} of {len(ratios)}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
