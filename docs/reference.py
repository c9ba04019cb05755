"""Print reference.md from the commands, the API, the settings and the registries."""

import annotationlib
import inspect
import re
from collections.abc import Iterable, Iterator

import typer

import oofkit
from oofkit.cli.application import app
from oofkit.competition import FoldSettings, JoinSettings, Settings
from oofkit.ensembles import Ensemble
from oofkit.metrics import find_metric, list_metric_names
from oofkit.models import MODELS
from oofkit.workspace import Result

# A NumPy-style field: its name and type on one line, and its description indented below.
FIELD_PATTERN = re.compile(r"^([*\w][^\n]*?)(?: : ([^\n]+))?\n {4}", re.MULTILINE)


def _format_table(header: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [header.split(","), ["---"] * len(header.split(",")), *rows]
    escaped_lines = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped_lines)


def _document_commands() -> Iterator[str]:
    yield "## Commands"
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### oofkit {name}\n\n{command.help}"
        rows = [
            (
                f"`{param.opts[0] if param.param_type_name == 'option' else param.name.upper()}`",
                param.help,
                f"`{param.default}`" if param.default else "",
            )
            for param in command.params
        ]
        if rows:
            yield _format_table("Option,Meaning,Default", rows)


def _document_settings() -> Iterator[str]:
    yield "## competition.toml"
    rows = [
        (f"`{prefix}{name}`", field.description)
        for prefix, model in (("", Settings), ("folds.", FoldSettings), ("join.", JoinSettings))
        for name, field in model.model_fields.items()
    ]
    yield _format_table("Setting,Meaning", rows)


def _document_registries() -> Iterator[str]:
    yield "## Metrics\n\nWith several targets, the score is the mean over them."
    rows = [
        (
            f"`{metric.name}`",
            "higher" if metric.greater_is_better else "lower",
            metric.prediction_type,
        )
        for metric in map(find_metric, list_metric_names())
    ]
    yield _format_table("Name,Better,Scores a", rows)
    yield "## Models"
    rows = [
        (f"`{name}`", model.__doc__.partition("\n")[0], ", ".join(model.search_space))
        for name, model in sorted(MODELS.items())
    ]
    yield _format_table("Name,Description,Tuned parameters", rows)


def _format_member(name: str, member: object) -> str:
    if callable(member) and member not in (Ensemble, Result, oofkit.OofkitError):
        signature = inspect.signature(member, annotation_format=annotationlib.Format.STRING)
        params = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        name += str(inspect.Signature([param for param in params if param.name != "self"]))
    text = (inspect.getdoc(member) or "").partition("\nExamples\n")[0]
    text = re.sub(r"^Returns\n-+\n(.+)\n {4}", r"Returns `\1`: ", text, flags=re.MULTILINE)
    summary, *sections = re.split(r"^\w+\n-+\n", text, flags=re.MULTILINE)
    fields = (FIELD_PATTERN.sub(_format_field, section) for section in sections)
    return f"`{name}`\n\n{summary}{''.join(fields)}".strip()


def _format_field(match: re.Match[str]) -> str:
    if match[1].startswith("Returns "):
        return match[0]
    return f"- `{match[1]}`{f' ({match[2]})' if match[2] else ''}: "


def _document_api() -> Iterator[str]:
    yield "## Python"
    for member in (*(getattr(oofkit, name) for name in oofkit.__all__), Ensemble, Result):
        yield f"### {member.__name__}\n\n{_format_member(member.__name__, member)}"
        if member in (oofkit.Workspace, Ensemble, Result):
            for name in (name for base in member.__mro__ for name in vars(base)):
                hidden_names = ("add_comparisons", *getattr(member, "__dataclass_fields__", ()))
                if name[0] != "_" and name not in hidden_names:
                    yield f"#### {_format_member(f'.{name}', getattr(member, name))}"


if __name__ == "__main__":
    print(
        "# Reference\n\nGenerated from the code by `make reference`.",
        *_document_commands(),
        *_document_settings(),
        *_document_registries(),
        *_document_api(),
        sep="\n\n",
    )
