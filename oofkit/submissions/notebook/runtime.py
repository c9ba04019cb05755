"""Build a Linux runtime that installs offline, on any host platform.

uv resolves and unpacks the wheels. rattler downloads conda-forge's Python packages and
micromamba, which installs them inside the notebook.
"""

import asyncio
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oofkit.errors import OofkitError, format_exception
from oofkit.features.serialization import PYTHON_VERSION
from oofkit.hashing import compute_digest
from oofkit.submissions import packaging

# Increment when the archive's layout changes, so that no earlier upload is reused.
RUNTIME_FORMAT = 1
GLIBC_VERSION = "2.28"  # The oldest that the wheels of NumPy, Arrow and XGBoost support.
MAX_ERROR_LENGTH = 600  # The last frames and the message of a traceback.
CONDA_CHANNEL = "conda-forge"
CONDA_SPECS = (
    f"python {PYTHON_VERSION}.* *_cp{PYTHON_VERSION.replace('.', '')}",
    "libgomp",
    "libstdcxx",
    "micromamba",
)
# XGBoost requires these 300 MB for multi-GPU training only.
MULTI_GPU_DISTRIBUTIONS = ["nvidia-nccl-cu12", "nvidia-nccl-cu13"]


def check_packaging_tools() -> None:
    """Raise `OofkitError` unless the `notebook` extra is installed."""
    if not all(map(importlib.util.find_spec, ("uv", "rattler"))):
        raise OofkitError(
            '--notebook needs an extra: run `pip install ".[notebook]"` in a clone of oofkit.'
        )


def resolve_requirements(libraries: Iterable[str]) -> list[str]:
    """Return the pinned Linux requirements of modules or distributions, at installed versions."""
    names = packaging.find_distributions(libraries)
    inputs = {"": sorted(names), "--constraints": packaging.pin_distributions(names)}
    options = ["compile", "--no-header", "--no-annotate"]
    return _run_uv(options, inputs | {"--excludes": MULTI_GPU_DISTRIBUTIONS}).split()


def compute_runtime_key(requirements: list[str]) -> str:
    """Return the digest that identifies the runtime, without building it."""
    return compute_digest(RUNTIME_FORMAT, CONDA_SPECS, GLIBC_VERSION, requirements)


def build_runtime(requirements: list[str], archive_path: Path) -> None:
    """Write the runtime with the pinned `requirements` to `archive_path`."""
    with tempfile.TemporaryDirectory(dir=archive_path.parent) as temporary_directory:
        directory = Path(temporary_directory)
        try:
            asyncio.run(_download_python(directory))
        except Exception as error:  # rattler's exceptions have no common base class.
            raise OofkitError(
                f"Could not download Python from {CONDA_CHANNEL}: {format_exception(error)}. "
                "Check your connection, and try again."
            ) from None
        _run_uv(
            ["install", "--no-deps", "--target", str(directory / "site-packages")],
            {"--requirements": requirements},
        )
        packaging.write_archive(packaging.list_directory_files(directory), archive_path)


async def _download_python(directory: Path) -> None:
    import rattler
    from rattler import package_streaming

    host_packages = {"__glibc": GLIBC_VERSION, "__linux": "5", "__unix": "0"}
    records: list[Any] = await rattler.solve(
        [CONDA_CHANNEL],
        CONDA_SPECS,
        platforms=["linux-64", "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in host_packages.items()
        ],
    )
    client = rattler.Client.default_client()
    (directory / "conda").mkdir()
    for record in records:
        if record.name.normalized == "micromamba":
            installer_directory = directory / "installer"
            await package_streaming.download_and_extract(
                client, record.url, installer_directory, record.sha256
            )
            (installer_directory / "bin" / "micromamba").rename(directory / "micromamba")
            shutil.rmtree(installer_directory)
        else:
            path = directory / "conda" / record.file_name
            await package_streaming.download_to_path(client, record.url, path)


def _run_uv(arguments: list[str], file_options: Mapping[str, Iterable[str]]) -> str:
    """Run `uv pip` for Kaggle's platform. Each of `file_options` receives a file of its lines."""
    command = [
        *(sys.executable, "-m", "uv", "pip", *arguments),
        # PyPI's build of PyTorch needs gigabytes of NVIDIA libraries, and the notebook has no GPU.
        *("--torch-backend", "cpu"),
        *("--quiet", "--only-binary", ":all:", "--python", sys.executable),
        *("--python-platform", f"x86_64-manylinux_{GLIBC_VERSION.replace('.', '_')}"),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for index, (option, lines) in enumerate(file_options.items()):
            path = Path(directory, f"{index}.txt")
            path.write_text("\n".join(lines), "utf-8")
            command += [option, str(path)] if option else [str(path)]
        process = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=directory)
    if process.returncode:
        reason = " ".join(process.stderr.split())[:MAX_ERROR_LENGTH]
        raise OofkitError(f"Could not get Linux wheels of the installed packages. uv: {reason}")
    return process.stdout
