"""Describe the built-in models from their source, since importing them also imports pandas."""

import ast
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

ZOO_DIRECTORY = Path(__file__).with_name("zoo")
FORECASTING_DIRECTORY = ZOO_DIRECTORY.parents[1] / "forecasting"


def describe_models() -> dict[str, str]:
    """Return each built-in model's summary by name, with the reason if it is unavailable."""
    descriptions = {}
    for path in (*ZOO_DIRECTORY.glob("*.py"), *FORECASTING_DIRECTORY.glob("*.py")):
        for summary, attributes in _iterate_registered_classes(ast.parse(path.read_bytes())):
            library = attributes.get("library")
            reason = library and explain_missing_library(library, attributes.get("extra", ""))
            note = f" Unavailable: {reason}." if reason else ""
            descriptions[attributes["name"]] = summary + note
    return dict(sorted(descriptions.items()))


def explain_missing_library(library: str, extra: str) -> str:
    """Return how to install the distribution `library`, or an empty string if it is installed."""
    try:
        importlib.metadata.distribution(library)
    except importlib.metadata.PackageNotFoundError:
        if extra:
            return f'it needs an extra: run `pip install ".[{extra}]"` in a clone of oofkit'
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"{library} is not installed, as it had no build for Python {python}; use 3.14"
    return ""


def _iterate_registered_classes(module: ast.Module) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each summary line and string attributes, including those of bases in `module`."""
    attributes_by_class: dict[str, dict[str, str]] = {}
    for node in module.body:
        if not isinstance(node, ast.ClassDef):
            continue
        attributes = attributes_by_class[node.name] = {}
        for base in reversed(node.bases):
            attributes |= attributes_by_class.get(ast.unparse(base), {})
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Constant(str(value))):
                    attributes[name] = value
        if "register_model" in map(ast.unparse, node.decorator_list):
            yield (ast.get_docstring(node) or "").partition("\n")[0], attributes
