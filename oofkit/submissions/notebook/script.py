"""The source of the generated notebook.

It runs offline on Kaggle's own Python, so it uses only the standard library of Python 3.12.
"""

import hashlib
import os
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

# Notebooks start in /kaggle/working, and their inputs are mounted under /kaggle/input.
INPUT_DIRECTORY = Path("../input")


def find_input_directory(slug: str) -> Path:
    """Return the mount point of a dataset or competition. Its depth varies between images."""
    for pattern in (slug, f"competitions/{slug}", f"datasets/*/{slug}"):
        for directory in INPUT_DIRECTORY.glob(pattern):
            return directory.resolve()
    raise FileNotFoundError(f"The input {slug} is not attached to this notebook.")


def find_data_file(directory: Path, filename: str) -> Path | None:
    """Return the least nested file named `filename`."""
    paths = (path for prefix in ("", "*/", "*/*/") for path in directory.glob(prefix + filename))
    return next(filter(Path.is_file, paths), None)


def check_joined_files(directory: Path, checksums: dict[str, str]) -> None:
    """Raise if Kaggle replaced a side table, since the models would read the bundled version."""
    for filename, checksum in checksums.items():
        if path := find_data_file(directory, filename):
            with path.open("rb") as file:
                if not hashlib.file_digest(file, "sha256").hexdigest().startswith(checksum):
                    raise ValueError(f"{filename} differs from the workspace's copy.")


def extract_dataset(slug: str, output_directory: Path) -> Path:
    """Extract the one archive of the dataset `slug`, and return `output_directory`."""
    with zipfile.ZipFile(next(find_input_directory(slug).glob("*.bin"))) as archive:
        archive.extractall(output_directory)
    return output_directory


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


def write_submission(config: dict[str, Any]) -> None:
    """Predict the competition's test file into submission.csv."""
    data_directory = find_input_directory(config["competition"])
    test_path = find_data_file(data_directory, config["test_filename"])
    if test_path is None:
        raise FileNotFoundError(f"{data_directory} has no {config['test_filename']}.")
    check_joined_files(data_directory, config["joined_file_checksums"])
    output_path = Path("submission.csv").resolve()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        runtime_directory = extract_dataset(config["runtime_dataset"], root / "runtime")
        bundle_directory = extract_dataset(config["models_dataset"], root / "bundle")
        prefix = root / "python"
        install_python(runtime_directory, prefix)
        site_packages = prefix / "lib" / f"python{config['python_version']}" / "site-packages"
        for path in [*(runtime_directory / "site-packages").iterdir(), bundle_directory / "oofkit"]:
            path.rename(site_packages / path.name)
        arguments = ["predict", str(test_path), "--name", config["record"], "--output", output_path]
        subprocess.run(
            [prefix / "bin" / "python", "-I", "-X", "utf8", "-m", "oofkit", *arguments],
            cwd=bundle_directory / "workspace",
            # Kaggle's own variables configure its Python, and must not reach this one.
            env={"HOME": str(root), "PATH": os.defpath, "LD_LIBRARY_PATH": str(prefix / "lib")},
            check=True,
        )
