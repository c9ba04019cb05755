"""The runtime builder, with the real uv and rattler on local package repositories."""

import hashlib
import importlib.metadata
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pytest
from kaggle_helpers import make_archive

from oofkit import OofkitError
from oofkit.submissions.notebook import runtime


def write_wheel(name, version, requirements=(), platform="any"):
    metadata = [f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    directory = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"PLATFORM = {platform!r}",
        f"{directory}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata]),
        f"{directory}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{directory}/RECORD": "",
    }
    Path(f"wheels/{name}-{version}-py3-none-{platform}.whl").write_bytes(make_archive(files))


def make_conda_package(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        archive.addfile(tarfile.TarInfo(f"bin/{name}"), io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def wheel_directory(monkeypatch):
    Path("wheels").mkdir()
    Path("uv.toml").write_text(
        f"no-index = true\nfind-links = [{Path('wheels').resolve().as_uri()!r}]"
    )
    monkeypatch.setenv("UV_CONFIG_FILE", str(Path("uv.toml").resolve()))
    monkeypatch.setenv("UV_OFFLINE", "1")


@pytest.fixture
def conda_channel(kaggle, monkeypatch):
    """Serve a channel from the fake's file storage."""
    packages = {}
    build = f"0_cp{runtime.PYTHON_VERSION.replace('.', '')}"
    version = f"{runtime.PYTHON_VERSION}.0"
    for name in ("python", "libgomp", "libstdcxx", "micromamba"):
        filename = f"{name}-{version}-{build}.tar.bz2"
        content = kaggle.storage[f"/channel/linux-64/{filename}"] = make_conda_package(name)
        packages[filename] = {
            "name": name,
            "version": version,
            "build": build,
            "build_number": 0,
            "subdir": "linux-64",
            "sha256": hashlib.sha256(content).hexdigest(),
        }
    kaggle.storage["/channel/linux-64/repodata.json"] = json.dumps({"packages": packages}).encode()
    kaggle.storage["/channel/noarch/repodata.json"] = b'{"packages": {}}'
    monkeypatch.setattr(runtime, "CONDA_CHANNEL", f"{kaggle.address}/channel")


def test_resolve_requirements_pins_installed_versions_for_linux():
    version = importlib.metadata.version("xgboost")
    requirements = [
        "nvidia-nccl-cu13",
        "helper; sys_platform == 'linux'",
        "unavailable; sys_platform == 'win32'",
    ]
    write_wheel("xgboost", version, requirements)
    write_wheel("xgboost", "999.0")
    write_wheel("helper", "1.0")
    resolved = runtime.resolve_requirements(["xgboost", "json", "oofkit"])
    assert resolved == ["helper==1.0", f"xgboost=={version}"]


def test_resolve_requirements_without_linux_wheel_names_package():
    write_wheel("xgboost", importlib.metadata.version("xgboost"), platform="win_amd64")
    with pytest.raises(OofkitError, match=r"Linux wheels.*xgboost"):
        runtime.resolve_requirements(["xgboost"])


def test_build_runtime_archives_installer_python_and_linux_wheels(conda_channel):
    for platform in ("win_amd64", "manylinux_2_28_x86_64"):
        write_wheel("helper", "1.0", platform=platform)
    runtime.build_runtime(["helper==1.0"], Path("runtime.bin").resolve())
    with zipfile.ZipFile("runtime.bin") as archive:
        names = archive.namelist()
        assert b"manylinux" in archive.read("site-packages/helper.py")
    assert "micromamba" in names
    assert len([name for name in names if name.startswith("conda/")]) == 3


def test_build_runtime_with_missing_package_gives_short_error(conda_channel, kaggle):
    kaggle.storage["/channel/linux-64/repodata.json"] = b'{"packages": {}}'
    with pytest.raises(OofkitError, match="Could not download Python"):
        runtime.build_runtime([], Path("runtime.bin").resolve())
