"""Locate the built-in recipes and write a starter recipe.py, without importing any recipe."""

import pkgutil
import textwrap
from pathlib import Path

from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.file_io import write_bytes

STARTER_TEMPLATE = Path(__file__).with_name("starter.py.txt")
FEATURES_TEMPLATE = '''\
def add_features(table):
    """Receive the train and test rows together, without the target, and return the same rows."""
    return table


features = {steps}
'''


def list_built_in_recipes() -> list[str]:
    """Return the names that the setting `recipe` accepts."""
    names = (module.name for module in pkgutil.iter_modules([Path(__file__).with_name("recipes")]))
    return [name.replace("_", "-") for name in names if not name.startswith("_")]


def find_recipe_module(name: str) -> str:
    """Return the qualified module name of a built-in recipe, or raise `OofkitError`."""
    if name not in (choices := list_built_in_recipes()):
        raise make_unknown_name_error("recipe", name, choices)
    return f"{__package__}.recipes.{name.replace('-', '_')}"


def write_starter_recipe(path: Path, built_in_name: str | None, *, has_records: bool) -> None:
    """Write a recipe.py that extends the built-in recipe `built_in_name`, if there is one.

    With `has_records` its features are commented out, since they would make every record stale.
    """
    if path.exists():
        raise OofkitError(f"{path} exists already. Edit it, or move it away first.")
    imports = ""
    steps = "add_features"
    if built_in_name:
        package_name, _, module_name = find_recipe_module(built_in_name).rpartition(".")
        imports = f"from {package_name} import {module_name} as built_in\n"
        steps = "[add_features, built_in.features]"
    features = textwrap.indent(FEATURES_TEMPLATE.format(steps=steps), "# " if has_records else "")
    source = STARTER_TEMPLATE.read_text("utf-8").replace("{imports}", imports)
    write_bytes(path, source.replace("{features}", features).encode())
