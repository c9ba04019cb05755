"""Inspect modules, bytecode and installed distributions for fingerprints."""

import dis
import importlib
import importlib.metadata
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from oofkit.hashing import compute_digest
from oofkit.user_code import is_user_file

type Instruction = tuple[str, Any]
"""An operation's name and its argument."""


def is_user_module(module: ModuleType | None) -> bool:
    """Return whether `module` is the user's code."""
    if module is None:
        return False
    path = get_module_path(module)
    # A launcher, such as a profiler, may run the user's script under its own `__main__`.
    return module.__name__ == "__main__" or bool(path and is_user_file(path))


def is_user_function(function: FunctionType) -> bool:
    """Return whether `function` is the user's code."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return is_user_file(function.__code__.co_filename) and (
        module is None or is_user_module(module)
    )


def iterate_instructions(code: CodeType) -> Iterator[Instruction]:
    """Yield the instructions of `code` and of nested code, without docstrings or line numbers."""
    yield "arguments", (code.co_argcount, code.co_kwonlyargcount, code.co_varnames)
    yield "handlers", code.co_exceptiontable
    instructions = list(dis.get_instructions(code))
    successors = [*instructions[1:], instructions[-1]]
    for instruction, successor in zip(instructions, successors, strict=True):
        if isinstance(instruction.argval, CodeType):
            yield from iterate_instructions(instruction.argval)
        elif successor.opname != "STORE_NAME" or successor.argval not in (
            "__firstlineno__",
            "__doc__",
        ):
            yield instruction.opname, instruction.argval


def import_referenced_modules(
    instructions: list[Instruction], namespace: Mapping[str, Any]
) -> list[ModuleType]:
    """Import the modules that a function with these instructions and globals would import."""
    names = []
    if any(isinstance(value, str) and value == "import_module" for _, value in instructions):
        names = [
            value
            for operation, value in instructions
            if operation == "LOAD_CONST" and isinstance(value, str)
        ]
    for index, (operation, value) in enumerate(instructions):
        if operation == "IMPORT_NAME":
            level = instructions[index - 2][1]
            members = instructions[index - 1][1] or ()
            name = "." * (level if isinstance(level, int) else 0) + value
            separator = "." if value else ""
            names += [name, *(name + separator + member for member in members)]
    modules = []
    for name in names:
        # An import that fails here fails again when the function runs, with a better message.
        with suppress(Exception), disable_bytecode_cache():
            modules.append(importlib.import_module(name, namespace.get("__package__")))
    return modules


@contextmanager
def disable_bytecode_cache() -> Iterator[None]:
    """Write no .pyc files, which miss an edit of the same length within the same second."""
    previous_value = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_value


@cache
def get_library_version(name: str) -> str:
    """Return a distribution's version without importing it, which can take longer than a run."""
    return importlib.metadata.version(name)


@cache
def digest_installed_package(package: ModuleType) -> str:
    """Return a digest of a top-level package's distribution metadata.

    It covers the file hashes in RECORD, so reinstalling edited code changes it at any version.
    """
    path = Path(get_module_path(package) or ".")
    directory = path.parent.parent if path.stem == "__init__" else path.parent
    prefixes = (f"{package.__name__}/", f"{package.__name__}.")
    distributions = {
        name: sorted(
            line for line in listing.splitlines() if line.startswith(prefixes) and "=" in line
        )
        for name, listing in _read_file_listings(directory).items()
        if any(f"\n{prefix}" in listing for prefix in prefixes)
    }
    return compute_digest(distributions, vars(package).get("__version__"))


@cache
def _read_file_listings(directory: Path) -> dict[str, str]:
    """Return the RECORD of each distribution in `directory`, by `NAME-VERSION.dist-info`."""
    paths = directory.glob("*.dist-info/RECORD")
    return {path.parent.name: "\n" + path.read_text("utf-8") for path in paths}


def get_module_path(module: ModuleType) -> str | None:
    """Return the file of a module, or the directory of a namespace package."""
    return getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
