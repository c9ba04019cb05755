"""Pair external OOF and test files by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from oofkit.competition.readers import TABLE_SUFFIXES, select_files, strip_compression
from oofkit.errors import OofkitError
from oofkit.predictions.records import derive_record_name

_OOF_TOKENS = {"oof", "train", "val", "valid", "cv"}
_TEST_TOKENS = {"test", "sub", "submission"}
_GENERIC_TOKENS = {"pred", "preds", "prediction", "predictions", "prob", "probs", "proba", "probas"}
# Pickles are listed so that they are refused by name. Text files in a directory are notes.
_LISTED_SUFFIXES = {*TABLE_SUFFIXES, ".npy", ".pkl", ".joblib", ".npz"} - {".txt"}

type _Tokens = tuple[str, ...]


class _Role(IntEnum):
    OOF = 0
    UNKNOWN = 1
    TEST = 2


@dataclass(frozen=True)
class PredictionFilePair:
    """The files of one prediction set, or of a wide table of them. Both paths can be one file."""

    name: str
    oof_path: Path
    test_path: Path
    pairing_error: str = ""


def find_file_pairs(paths: Iterable[Path]) -> list[PredictionFilePair]:
    """Pair the files that `paths` name or contain. An unpaired file is paired with itself."""
    files = list(dict.fromkeys(file for path in paths for file in _list_files(path)))
    match sorted(files, key=_infer_role):
        case [oof_path, test_path] if _infer_role(oof_path) < _infer_role(test_path) or (
            _infer_role(oof_path) == _Role.UNKNOWN
        ):
            return [PredictionFilePair(_derive_file_name(oof_path), oof_path, test_path)]
    groups: dict[_Role, dict[_Tokens, list[Path]]] = {role: defaultdict(list) for role in _Role}
    for path in files:
        groups[_infer_role(path)][_extract_name_tokens(strip_compression(path).stem)].append(path)
    pairs: list[PredictionFilePair] = []
    paired_paths = set()
    for tokens, oof_paths in groups[_Role.OOF].items():
        test_paths = _find_test_paths(tokens, groups)
        paired_paths |= {*oof_paths, *test_paths}
        pairs += _pair_group(oof_paths, test_paths)
    return pairs + [
        PredictionFilePair(_derive_file_name(path), path, path)
        for path in files
        if path not in paired_paths and "fold" not in path.stem.lower()
    ]


def derive_column_name(column: str) -> str:
    """Return the record name for a column of a wide table, without words such as `oof`."""
    return derive_record_name("_".join(_extract_name_tokens(column.replace("/", "-"))) or column)


def _list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise OofkitError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    return select_files(path.rglob("[!.]*"), _LISTED_SUFFIXES)


def _find_test_paths(tokens: _Tokens, groups: dict[_Role, dict[_Tokens, list[Path]]]) -> list[Path]:
    """Prefer test files of the same name, then of a longer name, then files without a role."""
    longer_named_paths = [
        path
        for test_tokens, paths in groups[_Role.TEST].items()
        if test_tokens[: len(tokens)] == tokens and test_tokens not in groups[_Role.OOF]
        for path in paths
    ]
    return (
        groups[_Role.TEST].get(tokens)
        or longer_named_paths
        or groups[_Role.UNKNOWN].get(tokens, [])
    )


def _pair_group(oof_paths: list[Path], test_paths: list[Path]) -> Iterator[PredictionFilePair]:
    spans_directories = len({path.parent for path in oof_paths}) > 1
    for oof_path in oof_paths:
        matches = [path for path in test_paths if path.parent == oof_path.parent] or test_paths
        matches = [path for path in matches if path.suffix == oof_path.suffix] or matches
        name = _derive_file_name(oof_path, [oof_path.parent.name] if spans_directories else [])
        filenames = " or ".join(path.name for path in matches)
        error = f"its test file could be {filenames}; add the right two files alone"
        test_path = matches[0] if matches else oof_path
        yield PredictionFilePair(name, oof_path, test_path, error if len(matches) > 1 else "")


def _split_tokens(text: str) -> list[str]:
    return [token for token in re.split(r"[_\s.-]+", text) if token]


def _extract_name_tokens(text: str) -> _Tokens:
    role_tokens = _OOF_TOKENS | _TEST_TOKENS | _GENERIC_TOKENS
    return tuple(token for token in _split_tokens(text) if token.lower() not in role_tokens)


def _infer_role(path: Path) -> _Role:
    file_tokens = set(_split_tokens(path.stem.lower()))
    for tokens in (file_tokens, {path.parent.name.lower()}):
        if tokens & _TEST_TOKENS:
            return _Role.TEST
        if tokens & _OOF_TOKENS:
            return _Role.OOF
    return _Role.TEST if file_tokens & _GENERIC_TOKENS else _Role.UNKNOWN


def _derive_file_name(path: Path, prefix_tokens: Iterable[str] = ()) -> str:
    tokens = (*prefix_tokens, *_extract_name_tokens(strip_compression(path).stem))
    return derive_record_name("_".join(tokens) or path.resolve().parent.name)
