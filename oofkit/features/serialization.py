"""Pickles of fitted pipelines that load without the user's modules, on any platform."""

import ast
import io
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import cloudpickle

from oofkit.errors import OofkitError
from oofkit.user_code import is_user_file

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode is valid only under the minor version that compiled it."""

# Cloudpickle's registry of modules to pickle by value is global.
_registry_lock = threading.RLock()


class _UserCodePickler(cloudpickle.Pickler):
    """Registers each user module that it meets for pickling by value, until `stack` closes."""

    def __init__(
        self, file: io.BytesIO, stack: ExitStack, prefix: str, *, with_source: bool
    ) -> None:
        super().__init__(file)
        self._stack = stack
        self._prefix = prefix
        self._with_source = with_source
        self._nested_code: set[CodeType] = set()

    @override
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return self._reduce_code(obj)
        if isinstance(obj, Path):  # A `WindowsPath` cannot be created on Linux.
            is_inside = self._prefix and str(obj).startswith(self._prefix)
            return Path, (str(obj) if is_inside else obj.as_posix(),)
        if isinstance(obj, type | FunctionType | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            is_registered = name in cloudpickle.list_registry_pickle_by_value()
            if not is_registered and name in sys.modules and is_user_module(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return super().reducer_override(obj)

    def _reduce_code(self, code: CodeType) -> Any:
        # cloudpickle 3.1.3 discards the filename, which locates an error in the user's code.
        arguments = tuple(
            code.co_filename if item == "<dynamic-code>" else item
            for item in self.dispatch_table[CodeType](code)[1]
        )
        if code in self._nested_code:
            return load_nested_code, (PYTHON_VERSION, arguments)
        self._nested_code.update(_iterate_nested_code(code))
        source = _find_source(code) if self._with_source else ""
        return load_code, (PYTHON_VERSION, arguments, code.co_qualname, source)


def load_code(python_version: str, arguments: tuple[Any, ...], name: str, source: str) -> CodeType:
    """Unpickle a function's code. Another Python's bytecode would abort the interpreter."""
    if python_version == PYTHON_VERSION:
        return CodeType(*arguments)
    if not source:
        raise OofkitError(
            f"The function {name} was saved by Python {python_version}, and this is Python "
            f"{PYTHON_VERSION}. Train it from its source again, or use Python {python_version}."
        )
    return _compile_function(source)


def load_nested_code(python_version: str, arguments: tuple[Any, ...]) -> CodeType | None:
    """Unpickle the code of an inner function. The source of the outer one includes it."""
    return CodeType(*arguments) if python_version == PYTHON_VERSION else None


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _iterate_nested_code(constant)


def _find_source(code: CodeType) -> str:
    """Return the argument of `_compile_function` that gives `code`, or "" if there is none."""
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        # The file may have been edited since it was imported.
        if code not in _iterate_nested_code(compile(tree, code.co_filename, "exec")):
            return ""
        sources = []
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and _is_source_of(node, code):
                function = ast.parse(f"def enclose({', '.join(code.co_freevars)}): pass").body[0]
                function.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]  # type: ignore[attr-defined]
                sources.append(ast.unparse(function))
        match sources:
            # A class renames the private attributes in its methods.
            case [source] if _compile_function(source).co_names == code.co_names:
                return source
    return ""


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    first_node = (*getattr(node, "decorator_list", ()), node)[0]
    name = getattr(node, "name", "<lambda>")
    return (first_node.lineno, name) == (code.co_firstlineno, code.co_name)


def _compile_function(source: str) -> CodeType:
    """Compile a function inside another, whose parameters are the variables of its closure."""
    enclosing_code = next(_iterate_nested_code(compile(source, "<stored function>", "exec")))
    # The code of its defaults and annotations precedes its own.
    return [item for item in enclosing_code.co_consts if isinstance(item, CodeType)][-1]


class _RelocatingUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, root: Path) -> None:
        super().__init__(io.BytesIO(content))
        self._root = root.absolute()

    @override
    def persistent_load(self, pid: bytes) -> str:
        return f"{self._root}{os.fsdecode(pid)}"


def is_user_module(name: str) -> bool:
    """Return whether the module `name` is user code. One that arrived by value is not loaded."""
    if name == "__main__" or name not in sys.modules:
        return True
    path = getattr(sys.modules[name], "__file__", None)
    return path is not None and is_user_file(path)


def serialize_pipeline(
    pipeline: object, root: Path | None = None, *, with_source: bool = False
) -> bytes:
    """Pickle `pipeline` with the user's code by value, so that later edits cannot change it.

    With `root`, paths in that workspace, such as a recipe's `__file__`, are stored relative to it.
    Only `load_pipeline` can then load the pickle. `with_source` adds each function's source, which
    another version of Python compiles in place of the bytecode.
    """

    def make_path_relative(value: object) -> bytes | None:
        if type(value) is str and value.startswith(prefix):
            suffix = value.removeprefix(prefix)
            return os.fsencode(suffix.replace(os.sep, "/")) if suffix[:1] in ("", os.sep) else None
        return None

    prefix = "" if root is None else str(root.absolute())
    file = io.BytesIO()
    with _registry_lock, ExitStack() as stack:
        pickler = _UserCodePickler(file, stack, prefix, with_source=with_source)
        if root is not None:
            pickler.persistent_id = make_path_relative
        pickler.dump(pipeline)
    return file.getvalue()


def try_serialize_pipeline(
    pipeline: object, root: Path | None = None, *, with_source: bool = False
) -> bytes | None:
    """Return the result of `serialize_pipeline`, or None if a user's object cannot be pickled."""
    try:
        return serialize_pipeline(pipeline, root, with_source=with_source)
    except Exception:  # An object's `__reduce__` may raise anything, and training must go on.
        return None


def load_pipeline(content: bytes, root: Path) -> Any:
    """Unpickle a pipeline, with its workspace paths under `root`."""
    return _RelocatingUnpickler(content, root).load()
