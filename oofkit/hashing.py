"""Content digests, which serve as cache keys and checksums."""

import hashlib
import json
from collections.abc import Buffer
from functools import cache
from pathlib import Path

DIGEST_LENGTH = 16


def compute_digest(*values: object) -> str:
    """Return a short, stable digest of JSON-like values."""
    return digest_bytes(json.dumps(values, sort_keys=True, default=str).encode())


def digest_bytes(content: Buffer) -> str:
    """Return the truncated SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def digest_file(path: Path) -> str:
    """Return the truncated SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


@cache
def digest_source(*packages: str) -> str:
    """Return a digest of `packages` and the top-level modules: their exact version."""
    patterns = ("*.py", *(f"{package}/**/*.py" for package in packages))
    root = Path(__file__).parent
    paths = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    # Git may check the same source out with CRLF on Windows.
    return compute_digest([digest_bytes(p.read_bytes().replace(b"\r\n", b"\n")) for p in paths])
