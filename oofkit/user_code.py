"""Distinguish the user's files from those of Python, installed libraries and oofkit."""

import sysconfig
from functools import cache
from pathlib import Path

INSTALLATION_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


@cache
def is_user_file(path: str) -> bool:
    """Return whether `path` is outside Python, the libraries and oofkit.

    Built-in recipes and code without a file, such as a notebook cell, count as the user's.
    """
    if path.startswith("<"):
        return not path.startswith("<frozen")
    resolved_path = Path(path).resolve()
    package_directory = Path(__file__).resolve().parent
    if resolved_path.is_relative_to(package_directory):
        return "recipes" in resolved_path.relative_to(package_directory).parts
    if (
        not INSTALLATION_DIRECTORY_NAMES.isdisjoint(resolved_path.parts)
        or resolved_path.suffix == ".pyx"
        or resolved_path.parent == _get_python_directory("scripts")
        or resolved_path.is_relative_to(_get_python_directory("stdlib"))
    ):
        return False
    return not any(
        resolved_path.relative_to(parent).as_posix() in _list_installed_files(parent)
        for parent in resolved_path.parents
    )


@cache
def _get_python_directory(name: str) -> Path:
    return Path(sysconfig.get_path(name)).resolve()


@cache
def _list_installed_files(directory: Path) -> set[str]:
    """Return the files that `pip install --target` put in `directory`, relative to it."""
    listings = (path.read_text("utf-8") for path in directory.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for listing in listings for line in listing.splitlines()}
