"""The share of teams on nine private leaderboards that an unattended search would beat.

    python benchmarks/leaderboards.py DIRECTORY [SLUG ...]

DIRECTORY holds, for each competition:

- SLUG/, its files, from `kaggle competitions download SLUG`.
- SLUG-scores.csv, its private leaderboard with a column `score`. MLE-Dojo/MLE-Dojo on GitHub has
  it, as mledojo/competitions/SLUG/info/private_leaderboard.csv.
- SLUG-original.csv, if the competition's data page links to a source table.

Each file may be compressed.
"""

import statistics
import sys
from pathlib import Path

import pandas as pd
from harness import make_empty_directory, measure_oofkit, print_header, print_row

from oofkit import Workspace

METRIC_AND_SECONDS = {
    "playground-series-s3e1": ("rmse", 120),
    "playground-series-s3e5": ("qwk", 60),
    "playground-series-s3e14": ("mae", 60),
    "playground-series-s4e1": ("auc", 120),
    "playground-series-s4e2": ("accuracy", 120),
    "playground-series-s4e3": ("auc", 60),
    "playground-series-s4e4": ("rmsle", 120),
    "amazon-employee-access-challenge": ("auc", 120),
    "prudential-life-insurance-assessment": ("qwk", 120),
}


def search_competition(directory: Path, slug: str) -> Workspace:
    metric, seconds = METRIC_AND_SECONDS[slug]
    path = make_empty_directory(slug) / "workspace"
    measure_oofkit("download", directory / slug, "--dir", path, "--metric", metric)
    for original_path in directory.glob(f"{slug}-original.csv*"):
        original_path.copy_into(path / "data")
        settings_path = path / "competition.toml"
        settings_path.write_text(f'original = "{original_path.name}"\n{settings_path.read_text()}')
    measure_oofkit("run", "--dir", path, "--time", f"{seconds}s")
    return Workspace(path)


def main() -> None:
    directory = Path(sys.argv[1])
    percentiles = []
    print_header("Competition", "Cross-validated score", "Teams beaten, %")
    for slug in sys.argv[2:] or METRIC_AND_SECONDS:
        workspace = search_competition(directory, slug)
        board = workspace.board()
        score = next(record.score for record in board if record.name == board.selected_name)
        team_scores = pd.read_csv(next(directory.glob(f"{slug}-scores.csv*"))).score
        sign = 1 if workspace.competition.evaluator.metric.greater_is_better else -1
        percentiles.append(100 * (sign * team_scores < sign * score).mean())
        print_row(slug, f"{score:.5f}", f"{percentiles[-1]:.0f}")
    print_row("Mean", "", f"{statistics.fmean(percentiles):.1f}")


if __name__ == "__main__":
    main()
