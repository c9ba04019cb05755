"""The source of the generated notebook.

It runs offline on Kaggle's own Python, so it uses only the standard library of Python 3.12, which
older notebook images have.
"""

import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

# Notebooks start in /kaggle/working, and their inputs are mounted under /kaggle/input.
INPUT_DIRECTORY = Path("../input")
PROGRAM = """import sys
sys.path.insert(0, sys.argv[1])
from oofkit.submissions.notebook.inference import run_inference
run_inference(*sys.argv[1:])
"""


def find_input_directory(slug: str) -> Path:
    """Return the mount point of a dataset or competition. Its depth varies between images."""
    for prefix in ("", "competitions/", "datasets/*/", "*/"):
        for directory in INPUT_DIRECTORY.glob(f"{prefix}{slug}/", case_sensitive=False):
            return directory.resolve()
    raise FileNotFoundError(f"The input {slug} is not attached to this notebook.")


def extract_dataset(slug: str, output_directory: Path) -> Path:
    """Extract the one archive of the dataset `slug`, and return `output_directory`."""
    directory = find_input_directory(slug)
    (path, *other_paths) = directory.iterdir()
    if other_paths or path.is_dir():  # Kaggle has extracted it.
        shutil.copytree(
            directory if other_paths else path, output_directory, copy_function=shutil.copyfile
        )
        for copied_directory in output_directory.glob("**/"):
            copied_directory.chmod(0o755)
        return output_directory
    with zipfile.ZipFile(path) as archive:
        archive.extractall(output_directory)
    return output_directory


def run_bundle(
    python: Path, arguments: list[Path], home: Path, variables: dict[str, str], **options: Any
) -> subprocess.CompletedProcess[bytes]:
    """Call `run_inference` of the bundle's own copy of oofkit, with `subprocess.run`'s `options`.

    It inherits no environment variable, since Kaggle's own would configure another Python.
    """
    command = [str(python), "-P", "-X", "utf8", "-c", PROGRAM, *map(str, arguments)]
    variables = variables | {"HOME": str(home), "USERPROFILE": str(home), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=home, env=variables, **options)


def install_python(runtime_directory: Path, prefix: Path) -> None:
    """Install the runtime's conda packages into `prefix`, offline."""
    installer = runtime_directory / "micromamba"
    installer.chmod(0o755)
    specification = runtime_directory / "explicit.txt"
    urls = [path.as_uri() for path in sorted((runtime_directory / "conda").iterdir())]
    specification.write_text("\n".join(["@EXPLICIT", *urls]))
    options = ["--yes", "--quiet", "--offline", "--no-rc", "--file", str(specification)]
    subprocess.run(
        [installer, "create", "--prefix", prefix, "--root-prefix", runtime_directory, *options],
        env={"HOME": str(runtime_directory), "PATH": os.defpath},
        check=True,
    )


def write_submission(competition: str, runtime_dataset: str, models_dataset: str) -> None:
    """Predict the competition's test file into submission.csv."""
    arguments = [find_input_directory(competition), Path("submission.csv").resolve()]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        runtime_directory = extract_dataset(runtime_dataset, root / "runtime")
        bundle_directory = extract_dataset(models_dataset, root / "bundle")
        prefix = root / "python"
        install_python(runtime_directory, prefix)
        site_packages = max(prefix.glob("lib/python3.*/site-packages")).resolve()
        for path in (runtime_directory / "site-packages").iterdir():
            path.rename(site_packages / path.name)
        search_paths = {"PATH": os.defpath, "LD_LIBRARY_PATH": str(prefix / "lib")}
        python = prefix / "bin" / "python"
        run_bundle(python, [bundle_directory, *arguments], root, search_paths, check=True)
