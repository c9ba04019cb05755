"""Observe which files user code reads, however their paths are built, and detect their edits.

An audit hook sees everything that Python opens. Native readers, such as Arrow's, raise no audit
event, so `sys.monitoring` reports the paths that user code passes to installed libraries.
"""

import atexit
import glob
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol

from oofkit.file_io import get_signature
from oofkit.hashing import compute_digest, digest_file
from oofkit.paths import WorkspacePaths
from oofkit.user_code import is_user_file

# A call site that has passed no path this often is in a numeric loop, which monitoring would slow.
MAX_PATHLESS_CALLS = 1000
_ARROW_PATH_CONVERTER = "_stringify_path"
# Debuggers, coverage tools, profilers and optimizers have reserved the other identifiers.
_UNRESERVED_TOOL_IDS = (4, 3)
# These open every file through Python or Arrow, and are called too often to be inspected.
_UNMONITORED_PACKAGES = sys.stdlib_module_names | {"numpy", "oofkit", "pandas", "scipy", "sklearn"}
_EXISTENCE_CHECKS = (Path.exists, Path.is_file, os.path.exists, os.path.isfile)
_WRITER_PATTERN = re.compile(r"write|save|dump|export|sink|output|^to_", re.IGNORECASE)
_READER_PATTERN = re.compile(r"read|scan|load|dataset", re.IGNORECASE)
_FILENAME_PATTERN = re.compile(r"[^'\n]{1,1000}\.[A-Za-z]\w{0,11}")
_QUOTED_FILENAME_PATTERN = re.compile(f"'({_FILENAME_PATTERN.pattern})'")

_SYSTEM_DIRECTORIES = (
    "/proc",
    "/sys",
    "/etc",
    "/usr/lib",
    "/usr/share/zoneinfo",
    "/usr/share/fonts",
)
_CACHE_DIRECTORY_NAMES = frozenset({".cache", ".config", "Caches", ".matplotlib"})
# These read source code, or their own cache of downloads.
_IGNORED_MODULES = ("importlib", "_frozen_importlib", "linecache", "zipimport", "huggingface_hub")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1]) + os.sep
_GLOB_EVENTS = ("glob.glob/2", "pathlib.Path.glob")
_LISTING_EVENTS = ("os.listdir", "os.scandir")
_EVENTS = frozenset({"open", "sqlite3.connect", *_GLOB_EVENTS, *_LISTING_EVENTS})
MAX_CACHED_CHECKSUMS = 10_000  # Bounds the memory of a long process, at about 3 MB.
_LAYOUT = WorkspacePaths(Path())
# These appear during a run, which must not change the listing of a workspace.
_GENERATED_NAMES = {
    "__pycache__",
    _LAYOUT.folds_directory.name,
    _LAYOUT.predictions_directory.name,
    _LAYOUT.submissions_directory.name,
    _LAYOUT.submission_file.name,
    _LAYOUT.report_file.name,
}


def compute_checksum(path: Path) -> str:
    """Return the digest of a regular file or of a glob pattern's matches, or "" for neither."""
    try:
        if path.is_file():
            return _digest_version(path, *get_signature(path))
        return _digest_matches(path) if glob.has_magic(str(path)) else ""
    except OSError, ValueError:
        return ""


@lru_cache(MAX_CACHED_CHECKSUMS)
def _digest_version(path: Path, *_signature: int) -> str:
    return digest_file(path)


def _digest_matches(pattern: Path) -> str:
    directory = next(parent for parent in pattern.parents if parent.is_dir())
    matches = glob.glob(str(pattern.relative_to(directory)), root_dir=directory, recursive=True)  # noqa: PTH207
    paths = (Path(match) for match in matches)
    names = sorted(path.as_posix() for path in paths if _GENERATED_NAMES.isdisjoint(path.parts))
    return compute_digest(names) if names else ""


def select_input_files(checksums: Mapping[str, str], paths: WorkspacePaths) -> dict[str, str]:
    """Convert the result of `track_file_reads` to the form that records store.

    Paths in the workspace become relative. Omitted are oofkit's internal state, and files that no
    longer exist here: temporary files, and those on a remote worker's disk.
    """
    input_files = {}
    for name, checksum in checksums.items():
        path = Path(name)
        if path.is_relative_to(paths.state_directory) or (checksum and not compute_checksum(path)):
            continue
        is_inside = path.is_relative_to(paths.root)
        input_files[path.relative_to(paths.root).as_posix() if is_inside else name] = checksum
    return input_files


def list_changed_files(input_files: Mapping[str, str], root: Path) -> list[str]:
    """Return the paths in `input_files` whose content no longer has the stored checksum.

    Parameters
    ----------
    input_files : mapping of str to str
        Checksums by path or glob pattern, absolute or relative to `root`.
    root : Path
        The workspace directory.
    """
    return [
        name
        for name, checksum in input_files.items()
        if compute_checksum(root / name) != checksum and not _has_moved(Path(name), checksum, root)
    ]


def _has_moved(path: Path, checksum: str, root: Path) -> bool:
    """Return whether a file outside the workspace has moved with a directory that holds both."""
    if not path.is_absolute() or compute_checksum(path):
        return False
    return any(
        compute_checksum(new_parent / path.relative_to(old_parent)) == checksum
        for new_parent in root.parents
        for old_parent in path.parents
        if "**" not in path.relative_to(old_parent).parts[:1]
    )


class PathCallback(Protocol):
    """Receives a string that may be a path. `is_dataset` allows a directory of files."""

    def __call__(
        self, path: str, *, is_existence_check: bool = False, is_dataset: bool = False
    ) -> None:
        """Handle one argument."""


def monitor_path_arguments(callback: PathCallback) -> None:
    """Call `callback` for the rest of this process. Irrelevant call sites are reported once."""
    tool_id = next(i for i in _UNRESERVED_TOOL_IDS if sys.monitoring.get_tool(i) is None)
    monitor = _CallMonitor(tool_id, callback)
    events = sys.monitoring.events
    sys.monitoring.use_tool_id(tool_id, "oofkit")
    sys.monitoring.register_callback(tool_id, events.PY_START, monitor.handle_start)
    sys.monitoring.register_callback(tool_id, events.CALL, monitor.handle_call)
    sys.monitoring.register_callback(tool_id, events.PY_RETURN, monitor.handle_return)
    sys.monitoring.set_events(tool_id, events.PY_START)
    # Finalizers run user code after this module's globals are cleared.
    atexit.register(sys.monitoring.clear_tool_id, tool_id)


class _CallMonitor:
    def __init__(self, tool_id: int, callback: PathCallback) -> None:
        self._tool_id = tool_id
        self._callback = callback
        self._pathless_call_counts = Counter[tuple[int, int]]()

    def handle_start(self, code: CodeType, _offset: int) -> object:
        """Monitor the calls in user code, and the function that converts every path for Arrow."""
        filename = code.co_filename
        if code.co_name == _ARROW_PATH_CONVERTER:
            sys.monitoring.set_local_events(self._tool_id, code, sys.monitoring.events.PY_RETURN)
        elif "site-packages" not in filename and is_user_file(filename):
            sys.monitoring.set_local_events(self._tool_id, code, sys.monitoring.events.CALL)
        return sys.monitoring.DISABLE

    def handle_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> object:
        """Report the first argument. That of a method is `self`, so also monitor the callee."""
        while isinstance(function, partial):
            function = function.func
        if any(function is check for check in _EXISTENCE_CHECKS):
            if isinstance(argument, str | Path):
                self._callback(str(argument), is_existence_check=True)
            return None
        name = _get_attribute(function, "__name__")
        owner = getattr(function, "__objclass__", function)
        package = _get_attribute(owner, "__module__").partition(".")[0]
        if not package or package in _UNMONITORED_PACKAGES or _WRITER_PATTERN.search(name):
            return sys.monitoring.DISABLE
        callee = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
        callee = callee.__func__ if isinstance(callee, MethodType) else callee
        if isinstance(callee, FunctionType):
            if is_user_file(callee.__code__.co_filename):
                return sys.monitoring.DISABLE
            events = sys.monitoring.events.PY_RETURN
            sys.monitoring.set_local_events(self._tool_id, callee.__code__, events)
        is_dataset = bool(_READER_PATTERN.search(name))
        return self._report_paths(code, offset, [argument], is_dataset=is_dataset)

    def handle_return(self, code: CodeType, offset: int, value: Any) -> object:
        """Report the arguments of a library function that user code called."""
        frame = sys._getframe(1)
        caller = frame.f_back
        if code.co_name == _ARROW_PATH_CONVERTER:
            while caller and not is_user_file(caller.f_code.co_filename):
                if _WRITER_PATTERN.search(caller.f_code.co_name):
                    return None
                caller = caller.f_back
            return self._report_paths(code, offset, [value], is_dataset=True)
        is_user_call = caller and is_user_file(caller.f_code.co_filename)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = [frame.f_locals.get(name) for name in names] if is_user_call else []
        return self._report_paths(code, offset, arguments, is_dataset=False)

    def _report_paths(
        self, code: CodeType, offset: int, arguments: list[Any], *, is_dataset: bool
    ) -> object:
        """Pass the paths to the callback. Stop monitoring an instruction that never has any."""
        paths = [path for item in arguments for path in _find_paths(item, is_dataset=is_dataset)]
        for path in paths:
            self._callback(path, is_dataset=is_dataset)
        site = (id(code), offset)
        self._pathless_call_counts[site] = 0 if paths else self._pathless_call_counts[site] + 1
        if self._pathless_call_counts[site] < MAX_PATHLESS_CALLS:
            return None
        del self._pathless_call_counts[site]
        return sys.monitoring.DISABLE


def _find_paths(argument: Any, *, is_dataset: bool) -> Iterator[str]:
    for value in argument if type(argument) in (list, tuple) else [argument]:
        if not isinstance(value, str | Path):
            return
        # An SQL query names its files in quotes. Other text must not cost a system call.
        yield from _QUOTED_FILENAME_PATTERN.findall(str(value))
        if value and (is_dataset or isinstance(value, Path) or _FILENAME_PATTERN.fullmatch(value)):
            yield str(value)


def _get_attribute(value: object, name: str) -> str:
    attribute = getattr(value, name, "")
    return attribute if isinstance(attribute, str) else ""


@dataclass
class _Recording:
    checksums: dict[str, str] = field(default_factory=dict)
    written_paths: set[str] = field(default_factory=set)


class _ThreadState(threading.local):
    recording: _Recording | None = None
    is_in_hook = False


_thread_state = _ThreadState()
_recordings: dict[int, _Recording] = {}
_memoized_functions: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def track_file_reads() -> Iterator[dict[str, str]]:
    """Record the files that this thread reads, with the threads that its user code starts.

    Yields
    ------
    dict
        Filled on exit: the checksum that each absolute path or glob pattern had when it was first
        read, or "" if it was missing. Files that were written, installed files and system files
        are omitted.
    """
    _install_hooks()
    for function in list(_memoized_functions):
        function.cache_clear()
    input_files: dict[str, str] = {}
    recording = _Recording()
    _thread_state.recording = recording
    _recordings[id(recording)] = recording
    try:
        yield input_files
    finally:
        del _recordings[id(recording)]
        _thread_state.recording = None
        for path in recording.checksums.keys() - recording.written_paths:
            checksum = recording.checksums[path]
            # A file that was missing and now exists was written by native code.
            if checksum or not Path(path).exists():
                input_files[path] = checksum


def register_memoized_function(function: Any) -> None:
    """Clear this `functools.cache` function before each recording, so that its reads are seen."""
    _memoized_functions.add(function)


@cache
def _install_hooks() -> None:
    # The hook cannot be removed, and interpreter shutdown clears globals but not closures.
    recordings = _recordings
    events = _EVENTS

    def filter_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if recordings and event in events and not _thread_state.is_in_hook:
            _handle_audit_event(event, arguments)

    sys.addaudithook(filter_audit_event)
    monitor_path_arguments(_handle_path_argument)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    with _enter_hook():
        path = os.fsdecode(arguments[0] or ".")
        if event == "open":
            _record_access(path, is_write=bool(arguments[2] & _WRITE_FLAGS))
        elif event == "sqlite3.connect":
            _record_access(path.removeprefix("file:").partition("?")[0])
        elif event == "glob.glob/2":
            _record_access(Path(arguments[2] or ".", path), is_listing=True)
        elif event == "pathlib.Path.glob":
            _record_access(Path(path, arguments[1]), is_listing=True)
        elif "glob" not in _list_calling_modules():
            _record_access(Path(path, "*"), is_listing=True)


def _handle_path_argument(
    path: str, *, is_existence_check: bool = False, is_dataset: bool = False
) -> None:
    if not _recordings or _thread_state.is_in_hook:
        return
    with _enter_hook():
        if is_existence_check:
            if not Path(path).exists():
                _record_access(path)
        elif Path(path).is_file():
            _record_access(path)
        elif is_dataset or glob.has_magic(path):
            pattern = Path(path) if glob.has_magic(path) else Path(path, "**", "*")
            matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
            for match in filter(Path.is_file, matches):
                _record_access(pattern, is_listing=True)
                _record_access(match)


@contextmanager
def _enter_hook() -> Iterator[None]:
    """Hide the hook's own file access. An argument that is not a path must not fail the call."""
    _thread_state.is_in_hook = True
    try:
        with suppress(OSError, TypeError, ValueError):
            yield
    finally:
        _thread_state.is_in_hook = False


def _record_access(path: str | Path, *, is_write: bool = False, is_listing: bool = False) -> None:
    absolute_path = os.path.abspath(path)  # noqa: PTH100 (a symbolic link can be redirected)
    recordings = _find_recordings(Path(absolute_path), is_listing=is_listing)
    if not (recordings and _is_input_path(Path(absolute_path))):
        return
    for recording in recordings:
        if is_write:
            recording.written_paths.add(absolute_path)
        elif absolute_path not in recording.checksums:
            recording.checksums[absolute_path] = compute_checksum(Path(absolute_path))


def _find_recordings(path: Path, *, is_listing: bool) -> Iterable[_Recording]:
    """Return the recordings to which the present call stack attributes an access."""
    recording = _thread_state.recording
    recordings = [recording] if recording else list(_recordings.values())
    is_in_library = False
    is_pool_thread = False
    for frame in _iterate_frames():
        filename = frame.f_code.co_filename
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith(_IGNORED_MODULES):
            return []
        if is_user_file(filename):
            return recordings
        if filename.startswith(_PACKAGE_DIRECTORY):
            # An installed feature step has no frame of user code. Libraries use their own caches.
            is_input = recording and is_in_library and not (is_listing or _is_in_home_cache(path))
            return recordings if is_input else []
        is_in_library |= module_name.partition(".")[0] not in sys.stdlib_module_names
        is_pool_thread |= module_name in ("concurrent.futures.thread", "multiprocessing.pool")
    return recordings if is_pool_thread and not is_listing else []


def _iterate_frames() -> Iterator[FrameType]:
    """Yield the callers of the hook, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _list_calling_modules() -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame in _iterate_frames()}


def _is_in_home_cache(path: Path) -> bool:
    return (
        path.is_relative_to(Path.home())
        and not _CACHE_DIRECTORY_NAMES.isdisjoint(path.parts)
        and not path.is_relative_to(Path.cwd())
    )


def _is_input_path(path: Path) -> bool:
    return is_user_file(str(path)) and not any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
