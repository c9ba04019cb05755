"""Cells that list several labels, such as `a b`, `a|b` or `['a', 'b']`."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

BRACKETS = ("[]", "{}", "()")
QUOTES = ("'", '"')
SEPARATOR_PATTERNS = (r" *\| *", r" *; *", r" *, *", r" ")
"""In order of precedence, since a label may contain a later one."""
MIN_COMBINATIONS_PER_LABEL = 2  # Class names that share words seldom outnumber their words.
_QUOTED_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


@dataclass(frozen=True)
class ListStyle:
    """The spelling of a list. `brackets` has an opening and a closing character, or none."""

    separator: str = " "
    brackets: str = ""
    quote: str = ""

    @classmethod
    def infer(cls, cells: Collection[str]) -> Self:
        """Return the style of stripped, non-empty `cells`."""
        ends = {cell[0] + cell[-1] for cell in cells}
        brackets = next((pair for pair in BRACKETS if ends == {pair}), "")
        quote = ""
        if brackets:
            cells = [cell[1:-1].strip() for cell in cells]
            first_characters = Counter(cell[:1] for cell in cells)
            quote = max(("", *QUOTES), key=lambda mark: first_characters[mark] * bool(mark))
        text = "\n".join(_QUOTED_PATTERN.sub("_", cell) if quote else cell for cell in cells)
        matches = (re.search(pattern, text) for pattern in SEPARATOR_PATTERNS)
        default = ", " if brackets else " "
        return cls(next((match[0] for match in matches if match), default), brackets, quote)

    def split_cell(self, cell: str) -> list[str]:
        """Return the labels of a stripped cell."""
        text = cell[1:-1] if self.brackets else cell
        if self.quote:
            return list(map(_unquote_label, _QUOTED_PATTERN.findall(text)))
        return list(filter(None, map(str.strip, text.split(self.separator.strip() or None))))

    def join_labels(self, labels: Iterable[str]) -> str:
        """Return the cell that lists `labels`."""
        if self.quote:
            labels = map(repr if self.quote == "'" else _quote_json, labels)
        return self.brackets[:1] + self.separator.join(labels) + self.brackets[1:]

    def are_lists(self, cells: Collection[str]) -> bool:
        """Return whether distinct `cells` combine labels, unlike class names of several words."""
        lists = list(map(self.split_cell, cells))
        label_count = len({label for labels in lists for label in labels})
        has_one_length = len(set(map(len, lists))) == 1
        if self.brackets:  # Intervals such as `[0, 10]` have more bounds than there are intervals.
            return not has_one_length or len(lists) > label_count
        single_labels = {labels[0] for labels in lists if len(labels) == 1}
        is_combination = [single_labels.issuperset(labels) for labels in lists if len(labels) > 1]
        return not has_one_length and (
            len(lists) > MIN_COMBINATIONS_PER_LABEL * label_count
            or 2 * sum(is_combination) > len(is_combination)
        )

    def adapt_to_sample(self, cells: Collection[str], labels: Collection[str]) -> ListStyle:
        """Return the style of the sample's `cells`, as far as they show one that suits `labels`."""
        style = ListStyle.infer(cells)
        lists = list(map(style.split_cell, cells))
        has_labels = any(lists) and all(label in labels for items in lists for label in items)
        is_shown = has_labels and (style.brackets or self.brackets or max(map(len, lists)) > 1)
        is_reversible = style.split_cell(style.join_labels(labels)) == list(labels)
        return style if is_shown and is_reversible else self


def _quote_json(label: str) -> str:
    return json.dumps(label, ensure_ascii=False)


def _unquote_label(text: str) -> str:
    if "\\" in text:
        with suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(text))
    return text[1:-1]
