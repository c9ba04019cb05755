"""Observe which files user code reads, however their paths are built.

An audit hook sees everything that Python opens. Native readers, such as Arrow's, raise no audit
event, so `sys.monitoring` reports the paths that user code passes to installed libraries.
"""

import glob
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from oofkit.predictions.call_monitoring import monitor_path_arguments
from oofkit.predictions.input_files import compute_checksum
from oofkit.user_code import is_user_file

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
