"""Atomic writes, JSON reads and file signatures."""

import errno
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. `durable` flushes it to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    """Replace `path` with the JSON encoding of `value` atomically."""
    write_bytes(path, json.dumps(value, indent=1).encode())


@contextmanager
def ignore_read_only() -> Iterator[None]:
    """Skip an optional write, such as a cache's, where the directory or the mount is read-only."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


def get_signature(path: Path) -> list[int]:
    """Return the metadata of a file that any write changes."""
    status = path.stat()
    # `cp -p` and `unzip` can replace a file and keep its modification time.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read_json(path: Path, default: Any = None) -> Any:
    """Return the JSON value in `path`, or `default` if the file is missing or corrupt."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return default
