"""Kill commands at random moments, and check that each resumes to the same submission bytes.

    python benchmarks/kills.py [KILL_COUNT]

The kills alternate between workspace creation, migration from format 1, and training. The first
two last milliseconds, so they are killed at a random file operation, and training at a random time.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from harness import OOFKIT_ARGUMENTS, make_empty_directory, measure_oofkit, measure_python

DEFAULT_KILL_COUNT = 50
MIN_DELAY_SECONDS = 0.2
FIXTURE_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "workspaces"
# Runs oofkit, kills it before the file operation that argv[1] numbers, and else prints their count.
LAUNCHER = """
import os, runpy, signal, sys
kill_index = int(sys.argv.pop(1))
operations = []
def count_operation(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") or (
        event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    ):
        operations.append(event)
        if len(operations) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count_operation)
try:
    runpy.run_module("oofkit", run_name="__main__")
finally:
    print(f"operation_count={len(operations)}")
"""


@dataclass
class Scenario:
    """`command` is killed and repeated, within the file operations of `window_command` if set."""

    phase: str
    command: list[str]
    window_command: list[str] | None = None
    archive: Path | None = None

    def prepare_directory(self) -> Path:
        directory = make_empty_directory("kills") / "workspace"
        if self.archive is None:
            return directory
        shutil.unpack_archive(self.archive, directory)
        return next(directory.rglob("competition.toml")).parent

    @cached_property
    def reference(self) -> tuple[float, object]:
        """The seconds and the outcome of an uninterrupted run."""
        directory = self.prepare_directory()
        seconds = measure_oofkit(*self.command, "--dir", directory).seconds
        return seconds, read_outcome(directory)

    @cached_property
    def operation_count(self) -> int:
        arguments = *self.window_command, "--dir", self.prepare_directory()
        output = measure_python("-P", "-c", LAUNCHER, 0, *arguments).output
        return int(re.search(r"operation_count=(\d+)", output)[1])

    def kill_and_resume(self, rng: random.Random) -> bool | None:
        """Return whether the outcome is the reference's, or None if the command ended first."""
        seconds, expected_outcome = self.reference
        launcher = OOFKIT_ARGUMENTS
        if self.window_command:
            launcher = "-P", "-c", LAUNCHER, str(rng.randint(1, self.operation_count))
        directory = self.prepare_directory()
        command = [sys.executable, *launcher, *self.command, "--dir", directory]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            if not self.window_command:
                time.sleep(rng.uniform(MIN_DELAY_SECONDS, seconds))
                run.kill()
        if run.returncode >= 0:
            return None
        try:
            measure_oofkit(*self.command, "--dir", directory)
        except subprocess.SubprocessError as error:
            print(f"Resuming {self.command} failed after a kill in {self.phase}:\n{error}")
            return False
        return read_outcome(directory) == expected_outcome


def read_outcome(directory: Path) -> tuple[bytes, dict[str, float]]:
    command = [sys.executable, *OOFKIT_ARGUMENTS, "board", "--json", "--dir", directory]
    records = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    scores = {record["name"]: record["score"] for record in records}
    return (directory / "submission.csv").read_bytes(), scores


def main(kill_count: int) -> None:
    rng = random.Random(0)
    creation = Scenario(
        "creation", ["run", "titanic", "--models=constant"], ["download", "titanic"]
    )
    training = Scenario("training", ["run", "titanic"])
    migrations = [
        Scenario("migration", ["train", "constant"], ["pick"], archive)
        for archive in sorted(FIXTURE_DIRECTORY.glob("format-1*.zip"))
        if "metric-argument" not in archive.name  # Only a Python call can supply its metric.
    ]
    kills = Counter()
    matches = Counter()
    for index in count():
        if kills.total() == kill_count:
            break
        scenario = (creation, migrations[index // 3 % len(migrations)], training)[index % 3]
        if (is_match := scenario.kill_and_resume(rng)) is not None:
            kills[scenario.phase] += 1
            matches[scenario.phase] += is_match
    for phase in kills:
        print(f"{phase}: {matches[phase]} of {kills[phase]}")
    print(
        f"{matches.total()} of {kill_count} killed commands resumed to the same bytes and scores."
    )
    sys.exit(matches.total() < kill_count)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_KILL_COUNT)
