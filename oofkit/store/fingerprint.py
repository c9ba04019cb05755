"""A digest of a value and of the user code that it reaches, without comments or line numbers."""

import copyreg
import dis
import functools
import importlib
import importlib.metadata
import os
import secrets
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from oofkit.hashing import compute_digest, digest_bytes
from oofkit.store.file_tracking import memoized_functions
from oofkit.store.records import (
    IMPLEMENTATION_LABEL_PREFIX,
    LIBRARY_LABEL_PREFIX,
    SCHEME_LABEL,
    VERSION_LABEL_PREFIXES,
)
from oofkit.user_code import is_user_file

type Instruction = tuple[str, Any]
"""An operation's name and its argument."""

# Increment it with any change to the digests, or an upgrade looks like an edit of every recipe.
SCHEME_VERSION = 2
_NONCE_LABEL = "nonce"
_SCALAR_TYPES = (types.NoneType, bool, int, float, complex, bytes, range, types.EllipsisType)
_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__", "__doc__", "__firstlineno__", "__module__", "__weakref__", "_abc_impl",
    "__slotnames__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__",
    "__dataclass_params__",
}  # fmt: skip
_DYNAMIC_LOOKUP_BUILTINS = {"getattr", "vars", "globals", "eval", "exec"}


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


def get_class_versions(class_: type) -> dict[str, int]:
    """Return each `version` that a built-in class or one of its bases sets, by class name."""
    return {
        base.__name__: vars(base)["version"]
        for base in class_.__mro__
        if base.__module__.startswith("oofkit.") and "version" in vars(base)
    }


def get_module_path(module: ModuleType) -> str | None:
    """Return the file of a module, or the directory of a namespace package."""
    return getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)


class Fingerprint:
    """Digests of an object graph, by label.

    Parameters
    ----------
    root : Path
        The workspace directory. Paths inside it keep their digest when it is moved.

    Attributes
    ----------
    components : dict
        A digest for each added value, and each function, class, global and library reached.
    opaque_objects : list of str
        Objects that could not be inspected. With any, the fingerprint equals no other.
    modules : dict
        The user's modules that were reached, by name.
    imported_modules : dict
        Those of `modules` that a function imports when it is called.
    """

    def __init__(self, root: Path) -> None:
        self.components = {SCHEME_LABEL: str(SCHEME_VERSION)}
        self.opaque_objects: list[str] = []
        self.modules: dict[str, ModuleType] = {}
        self.imported_modules: dict[str, ModuleType] = {}
        self._root = root
        self._environment = dict(os.environ)
        self._uses_environment = False
        self._variable_names: set[str] = set()
        self._covered_variable_names: set[str] = set()
        # Each value is referenced beside its digest, so that its id cannot be reused.
        self._visited: dict[int, tuple[Any, str]] = {}

    def add(self, label: str, value: Any) -> None:
        """Add `value` and everything that it reaches."""
        try:
            self._add_component(label, self._encode(value))
        except RecursionError:
            self._add_component(label, self._mark_opaque(value))
        # A variable's name can reach the function that reads it as a global or an argument.
        if self._uses_environment:
            for name in self._variable_names - self._covered_variable_names:
                self.components[f"variable {name}"] = compute_digest(self._environment[name])

    @property
    def code_digest(self) -> str:
        """A digest that changes with an edit of user code, and with no library's version."""
        return compute_digest(
            {
                label: digest
                for label, digest in self.components.items()
                if label != _NONCE_LABEL and not label.startswith(VERSION_LABEL_PREFIXES)
            }
        )

    @property
    def code_key(self) -> str:
        """`code_digest`, after a prefix. Only keys with equal prefixes are comparable."""
        return f"{sys.implementation.cache_tag}-{SCHEME_VERSION} {self.code_digest}"

    def _add_component(self, label: str, encoding: Any) -> None:
        digest = compute_digest(encoding)
        previous_digest = self.components.get(label, digest)
        # Distinct objects, such as lambdas, can share a label.
        self.components[label] = (
            digest if previous_digest == digest else compute_digest(previous_digest, digest)
        )

    def _encode(self, value: Any) -> Any:
        """Return a JSON-like value that differs whenever the behavior of `value` can."""
        if isinstance(value, str | Path):
            if value in self._environment:
                self._variable_names.add(str(value))
            text = str(value).replace(str(self._root), "<workspace>")
            # A path in the workspace has the same digest on Windows.
            return repr(text.replace("\\", "/") if text.startswith("<workspace>") else text)
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if type(value) in (tuple, frozenset):
            return self._encode_object(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = (value, "itself")
            self._visited[id(value)] = (value, compute_digest(self._encode_object(value)))
        return self._visited[id(value)][1]

    def _encode_object(self, value: Any) -> Any:
        match value:
            case _ if type(value) in (list, tuple):
                return [type(value).__name__, *map(self._encode, value)]
            case set() | frozenset():
                items = sorted(value, key=repr)
                return sorted(compute_digest(self._encode(item)) for item in items)
            case _ if type(value) in (dict, types.MappingProxyType):
                return [(self._encode(key), self._encode(item)) for key, item in value.items()]
            case np.ndarray() if value.dtype != object:
                return value.dtype.str, value.shape, digest_bytes(value.tobytes())
            case pd.DataFrame() | pd.Series() | pd.Index():
                return self._encode_frame(pd.DataFrame(value))
            case ModuleType():
                return self._encode_module(value, None)
            case FunctionType():
                return self._encode_function(value)
            case types.MethodType():
                return self._encode((value.__func__, value.__self__))
            case type():
                return self._encode_class(value)
            case property():
                return self._encode((value.fget, value.fset))
            case functools.cached_property():
                return self._encode(value.func)
            case types.MemberDescriptorType() | types.GetSetDescriptorType():
                return value.__name__
            case _ if value is os.environ:
                self._uses_environment = True
                return "the environment"
            case classmethod():
                return "classmethod", self._encode(value.__func__)
            case _ if callable(value) and hasattr(value, "__wrapped__"):
                if hasattr(value, "cache_clear"):
                    memoized_functions.add(value)
                return type(value).__name__, self._encode(value.__wrapped__)
        return self._encode_state(value)

    def _encode_frame(self, frame: pd.DataFrame) -> Any:
        try:
            row_hashes = pd.util.hash_pandas_object(frame).to_numpy()
        except TypeError:
            return self._encode(frame.to_dict("split"))
        schema = [*map(repr, frame.columns), *map(repr, frame.dtypes)]
        return [*schema, digest_bytes(row_hashes.tobytes())]

    def _encode_state(self, value: Any) -> Any:
        """Encode what pickle would store, which is all that a worker receives."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return self._mark_opaque(value)
        if isinstance(state, str):
            return self._encode_library(getattr(value, "__module__", None) or ""), state
        return [self._encode(list(item) if isinstance(item, Iterator) else item) for item in state]

    def _mark_opaque(self, value: Any) -> str:
        self.opaque_objects.append(f"a {type(value).__name__} object")
        self.components[_NONCE_LABEL] = secrets.token_hex()
        return "opaque"

    def _encode_library(self, module_name: str) -> str:
        name = module_name.partition(".")[0]
        if name == "oofkit":  # Moving a class to another module changes no prediction.
            return name
        if name in sys.modules and name not in sys.stdlib_module_names:
            version = digest_installed_package(sys.modules[name])
            self.components[LIBRARY_LABEL_PREFIX + name] = version
        return module_name

    def _encode_module(self, module: ModuleType, names: set[str] | None) -> Any:
        """Of a user's module, only the attributes in `names` are reachable; None means all."""
        if not is_user_module(module):
            return self._encode_library(module.__name__)
        self.modules[module.__name__] = module
        return self._add_namespace(vars(module), names, module.__name__)

    def _add_namespace(
        self, namespace: Mapping[str, Any], names: set[str] | None, module_name: str = ""
    ) -> list[str]:
        reachable_names = [
            name
            for name in sorted(namespace)
            if (name in names if names else not name.startswith("__"))
        ]
        for name in reachable_names:
            value = namespace[name]
            if not isinstance(value, ModuleType):
                is_code = isinstance(value, FunctionType | type)
                self._add_component(name if is_code else f"value of {name}", self._encode(value))
            elif (
                not module_name
                or value.__name__.startswith(f"{module_name}.")
                or not is_user_module(value)
            ):
                self._encode_module(value, names)
            else:
                self._encode(value)
        return reachable_names

    def _encode_function(self, function: FunctionType) -> Any:
        closure_values = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is still empty.
                closure_values.append(cell.cell_contents)
        if not is_user_function(function):
            # A library's decorator can hold the user's function.
            wrapped_values = [
                self._encode(value)
                for value in closure_values
                if callable(value) or isinstance(value, int | float | str)
            ]
            module_name = self._encode_library(function.__module__ or "")
            return module_name, function.__qualname__, wrapped_values
        if is_user_module(sys.modules.get(function.__module__)):
            self.modules[function.__module__] = sys.modules[function.__module__]
        instructions = list(iterate_instructions(function.__code__))
        self._add_references(instructions, function.__globals__)
        code = [(operation, self._encode(value)) for operation, value in instructions]
        state = (function.__defaults__, function.__kwdefaults__, closure_values, vars(function))
        return code, self._encode(state)

    def _add_references(
        self, instructions: list[tuple[str, Any]], namespace: Mapping[str, Any]
    ) -> None:
        """Add the globals, modules and environment variables that a function's code can reach."""
        strings = {value for _, value in instructions if isinstance(value, str)}
        global_names = {
            value for operation, value in instructions if operation in ("LOAD_GLOBAL", "LOAD_NAME")
        }
        names = strings if global_names & _DYNAMIC_LOOKUP_BUILTINS else global_names
        scope = {name: namespace[name] for name in names if name in namespace}
        self._add_namespace(scope, strings or {""})
        if "getattr" in global_names:
            self._encode([item for item in scope.values() if isinstance(item, ModuleType)])
        for module in import_referenced_modules(instructions, namespace):
            self._encode_module(module, strings)
            if is_user_module(module):
                self.imported_modules[module.__name__] = module
        if strings & {"environ", "getenv"}:
            variables = {name: os.environ.get(name) for name in strings if "\0" not in name}
            self._add_component("environment", variables)
            self._uses_environment = True
            self._covered_variable_names |= strings

    def _encode_class(self, class_: type) -> Any:
        module = sys.modules.get(class_.__module__)
        if module is not None:
            if not is_user_module(module):
                if versions := get_class_versions(class_):
                    label = IMPLEMENTATION_LABEL_PREFIX + class_.__name__
                    self.components[label] = compute_digest(versions)
                return self._encode_library(class_.__module__), class_.__qualname__
            self.modules[class_.__module__] = module
        for name, value in sorted(vars(class_).items()):
            # scikit-learn adds its `set_*_request` descriptors to subclasses.
            if name not in _IGNORED_CLASS_ATTRIBUTES and type(value).__name__ != "RequestMethod":
                self._add_component(f"{class_.__name__}.{name}", self._encode(value))
        return class_.__qualname__, self._encode(class_.__bases__)
