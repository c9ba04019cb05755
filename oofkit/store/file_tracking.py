"""Observe which files user code reads, however their paths are built, and detect their edits.

An audit hook sees everything that Python opens. Native readers, such as Arrow's, raise no audit
event, so `sys.monitoring` reports the paths that user code passes to installed libraries.
"""

import atexit
import glob
import inspect
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from oofkit.file_io import get_signature
from oofkit.hashing import compute_digest, digest_file
from oofkit.paths import WorkspacePaths
from oofkit.user_code import is_user_file

# A call site that has passed no path this often is in a numeric loop, which monitoring would slow.
MAX_PATHLESS_CALLS = 1000
# Arrow has no public hook for file access, but every one of its readers calls this function.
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
_CODE_EVENTS = sys.monitoring.events
_AUDIT_EVENTS = frozenset(
    {"open", "sqlite3.connect", "glob.glob/2", "pathlib.Path.glob", "os.listdir", "os.scandir"}
)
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


type _Recording = dict[str, str | None]
"""The checksum of each path when it was first read, or None once it is written."""


class _ThreadState(threading.local):
    recording: _Recording | None = None
    is_in_hook = False


_thread_state = _ThreadState()
_recordings: dict[int, _Recording] = {}
memoized_functions: weakref.WeakSet[Any] = weakref.WeakSet()
"""`functools.cache` functions to clear before each recording, so that their reads are seen."""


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
    for function in list(memoized_functions):
        function.cache_clear()
    input_files: dict[str, str] = {}
    recording: _Recording = {}
    _thread_state.recording = _recordings[id(recording)] = recording
    try:
        yield input_files
    finally:
        del _recordings[id(recording)]
        _thread_state.recording = None
        for path, checksum in list(recording.items()):
            # A file that was missing and now exists was written by native code.
            if checksum is not None and (checksum or not Path(path).exists()):
                input_files[path] = checksum


@cache
def _install_hooks() -> None:
    # The hook cannot be removed, and interpreter shutdown clears globals but not closures.
    recordings = _recordings
    events = _AUDIT_EVENTS

    def filter_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if recordings and event in events:
            _run_hook(_record_audit_event, event, arguments)

    sys.addaudithook(filter_audit_event)
    _CallMonitor()


class _CallMonitor:
    """Records path arguments for the rest of this process. Irrelevant call sites report once."""

    def __init__(self) -> None:
        monitoring = sys.monitoring
        self._tool_id = next(i for i in _UNRESERVED_TOOL_IDS if monitoring.get_tool(i) is None)
        self._pathless_call_counts = Counter[tuple[int, int]]()
        monitoring.use_tool_id(self._tool_id, "oofkit")
        monitoring.register_callback(self._tool_id, _CODE_EVENTS.PY_START, self.handle_start)
        monitoring.register_callback(self._tool_id, _CODE_EVENTS.CALL, self.handle_call)
        monitoring.register_callback(self._tool_id, _CODE_EVENTS.PY_RETURN, self.handle_return)
        monitoring.set_events(self._tool_id, _CODE_EVENTS.PY_START)
        # Finalizers run user code after this module's globals are cleared.
        atexit.register(monitoring.clear_tool_id, self._tool_id)

    def handle_start(self, code: CodeType, _offset: int) -> object:
        """Monitor the calls in user code, and the function that converts every path for Arrow."""
        filename = code.co_filename
        if code.co_name == _ARROW_PATH_CONVERTER:
            sys.monitoring.set_local_events(self._tool_id, code, _CODE_EVENTS.PY_RETURN)
        elif "site-packages" not in filename and is_user_file(filename):
            sys.monitoring.set_local_events(self._tool_id, code, _CODE_EVENTS.CALL)
        return sys.monitoring.DISABLE

    def handle_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> object:
        """Report the first argument. That of a method is `self`, so also monitor the callee."""
        while isinstance(function, partial):
            function = function.func
        if any(function is check for check in _EXISTENCE_CHECKS):
            if isinstance(argument, str | Path):
                _run_hook(_record_if_missing, argument)
            return None
        name = str(getattr(function, "__name__", ""))
        module_name = getattr(getattr(function, "__objclass__", function), "__module__", None)
        package = module_name.partition(".")[0] if isinstance(module_name, str) else ""
        if not package or package in _UNMONITORED_PACKAGES or _WRITER_PATTERN.search(name):
            return sys.monitoring.DISABLE
        callee = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
        callee = callee.__func__ if isinstance(callee, MethodType) else callee
        if isinstance(callee, FunctionType):
            if is_user_file(callee.__code__.co_filename):
                return sys.monitoring.DISABLE
            sys.monitoring.set_local_events(self._tool_id, callee.__code__, _CODE_EVENTS.PY_RETURN)
        is_dataset = bool(_READER_PATTERN.search(name))
        return self._report_paths(code, offset, [argument], is_dataset=is_dataset)

    def handle_return(self, code: CodeType, offset: int, value: Any) -> object:
        """Report the arguments of a library function that user code called."""
        callers = _iterate_frames()
        frame = next(callers)
        if code.co_name == _ARROW_PATH_CONVERTER:
            library_frames = takewhile(lambda caller: not _is_user_frame(caller), callers)
            if any(_WRITER_PATTERN.search(caller.f_code.co_name) for caller in library_frames):
                return None
            return self._report_paths(code, offset, [value], is_dataset=True)
        is_user_call = frame.f_back and _is_user_frame(frame.f_back)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = [frame.f_locals.get(name) for name in names] if is_user_call else []
        return self._report_paths(code, offset, arguments, is_dataset=False)

    def _report_paths(
        self, code: CodeType, offset: int, arguments: list[Any], *, is_dataset: bool
    ) -> object:
        """Record the paths in `arguments`. Stop monitoring an instruction that never has any."""
        paths = [path for item in arguments for path in _find_paths(item, is_dataset=is_dataset)]
        for path in paths:
            _run_hook(_record_path_argument, path, is_dataset=is_dataset)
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


def _run_hook(hook: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Hide the hook's own file access. An argument that is not a path must not fail the call."""
    if _recordings and not _thread_state.is_in_hook:
        _thread_state.is_in_hook = True
        try:
            with suppress(OSError, TypeError, ValueError):
                hook(*arguments, **options)
        finally:
            _thread_state.is_in_hook = False


def _record_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    path = os.fsdecode(arguments[0] or ".")
    if event == "open":
        _record_access(path, is_write=bool(arguments[2] & _WRITE_FLAGS))
    elif event == "sqlite3.connect":
        _record_access(path.removeprefix("file:").partition("?")[0])
    elif event == "glob.glob/2":
        _record_access(Path(arguments[2] or ".", path), is_listing=True)
    elif event == "pathlib.Path.glob":
        _record_access(Path(path, arguments[1]), is_listing=True)
    elif all(frame.f_globals.get("__name__") != "glob" for frame in _iterate_frames()):
        _record_access(Path(path, "*"), is_listing=True)


def _record_if_missing(path: str | Path) -> None:
    if not Path(path).exists():
        _record_access(path)


def _record_path_argument(path: str, *, is_dataset: bool) -> None:
    """Record a file, a glob pattern's files or, if `is_dataset`, a directory's files."""
    if Path(path).is_file():
        _record_access(path)
    elif is_dataset or glob.has_magic(path):
        pattern = Path(path) if glob.has_magic(path) else Path(path, "**", "*")
        for match in filter(os.path.isfile, glob.glob(str(pattern), recursive=True)):  # noqa: PTH207
            _record_access(pattern, is_listing=True)
            _record_access(match)


def _record_access(name: str | Path, *, is_write: bool = False, is_listing: bool = False) -> None:
    path = Path(os.path.abspath(name))  # noqa: PTH100 (a symbolic link can be redirected)
    if not (_is_user_access(path, is_listing=is_listing) and is_user_file(str(path))):
        return
    if any(map(path.is_relative_to, _SYSTEM_DIRECTORIES)):
        return
    thread_recording = _thread_state.recording
    for recording in list(_recordings.values()) if thread_recording is None else [thread_recording]:
        if is_write or str(path) not in recording:
            recording[str(path)] = None if is_write else compute_checksum(path)


def _is_user_access(path: Path, *, is_listing: bool) -> bool:
    """Return whether the present call stack attributes an access to the recorded code."""
    is_in_library = False
    is_pool_thread = False
    for frame in _iterate_frames():
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith(_IGNORED_MODULES):
            return False
        if _is_user_frame(frame):
            return True
        if frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            # An installed feature step has no frame of user code. Libraries use their own caches.
            is_step = is_in_library and _thread_state.recording is not None
            return is_step and not (is_listing or _is_in_home_cache(path))
        is_in_library |= module_name.partition(".")[0] not in sys.stdlib_module_names
        is_pool_thread |= module_name in ("concurrent.futures.thread", "multiprocessing.pool")
    return is_pool_thread and not is_listing


def _iterate_frames() -> Iterator[FrameType]:
    """Yield the callers of the hook, the innermost first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def _is_in_home_cache(path: Path) -> bool:
    return (
        path.is_relative_to(Path.home())
        and not _CACHE_DIRECTORY_NAMES.isdisjoint(path.parts)
        and not path.is_relative_to(Path.cwd())
    )
