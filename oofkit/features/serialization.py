"""Pickles of fitted pipelines that load without the user's modules."""

import io
import os
import pickle
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import cloudpickle

from oofkit.user_code import is_user_file

# Cloudpickle's registry of modules to pickle by value is global.
_registry_lock = threading.RLock()


class _UserCodePickler(cloudpickle.Pickler):
    """Registers each user module that it meets for pickling by value, until `stack` closes."""

    def __init__(self, file: io.BytesIO, stack: ExitStack) -> None:
        super().__init__(file)
        self._stack = stack

    @override
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle 3.1.3 discards the filename, which locates an error in the user's code.
            constructor, arguments = self.dispatch_table[CodeType](obj)
            return constructor, tuple(
                obj.co_filename if item == "<dynamic-code>" else item for item in arguments
            )
        if isinstance(obj, type | FunctionType | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            is_registered = name in cloudpickle.list_registry_pickle_by_value()
            if not is_registered and name in sys.modules and is_user_module(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return super().reducer_override(obj)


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


def serialize_pipeline(pipeline: object, root: Path | None = None) -> bytes:
    """Pickle `pipeline` with the user's code by value, so that later edits cannot change it.

    With `root`, paths in that workspace, such as a recipe's `__file__`, are stored relative to it.
    Only `load_pipeline` can then load the pickle.
    """

    def make_path_relative(value: object) -> bytes | None:
        if type(value) is str and value.startswith(prefix):
            suffix = value.removeprefix(prefix)
            return os.fsencode(suffix) if suffix[:1] in ("", os.sep) else None
        return None

    prefix = str(root and root.absolute())
    file = io.BytesIO()
    with _registry_lock, ExitStack() as stack:
        pickler = _UserCodePickler(file, stack)
        if root is not None:
            pickler.persistent_id = make_path_relative
        pickler.dump(pipeline)
    return file.getvalue()


def try_serialize_pipeline(pipeline: object, root: Path | None = None) -> bytes | None:
    """Return the result of `serialize_pipeline`, or None if a user's object cannot be pickled."""
    try:
        return serialize_pipeline(pipeline, root)
    except Exception:  # An object's `__reduce__` may raise anything, and training must go on.
        return None


def load_pipeline(content: bytes, root: Path) -> Any:
    """Unpickle a pipeline, with its workspace paths under `root`."""
    return _RelocatingUnpickler(content, root).load()
