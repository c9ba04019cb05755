"""The time budget of a search."""

import re

from oofkit.competition import Competition
from oofkit.errors import OofkitError
from oofkit.search.costs import OUTPUT_EXPONENT, estimate_relative_cost

SECONDS_PER_UNIT = {"h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
RELATIVE_COST_PER_MINUTE = 6  # Gives two cores about the time that the portfolio needs.
MAX_DEFAULT_MINUTES = 30  # A longer run should be the user's decision.


def parse_duration(value: str | float) -> float:
    """Return the seconds in a number, or in a duration such as "90s", "10m" or "1h30m"."""
    text = str(value).lower().replace(" ", "")
    terms = re.findall(r"(\d+(?:\.\d+)?)(h|min|m|s|$)", text)
    seconds = sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in terms)
    if "".join(count + unit for count, unit in terms) != text or seconds <= 0:
        raise OofkitError(
            f"time must be a positive duration such as 90s, 10m or 2h; got {value!r}."
        )
    return seconds


def get_default_budget(competition: Competition) -> float:
    """Return the default search time in seconds: 1 to 30 minutes, by the size of the table."""
    row_count = len(competition.train_ids) + len(competition.original_y)
    relative_cost = estimate_relative_cost(row_count, competition.table.shape[1])
    relative_cost *= len(competition.output_names) ** OUTPUT_EXPONENT
    minutes = round(relative_cost / RELATIVE_COST_PER_MINUTE)
    return float(SECONDS_PER_UNIT["min"] * min(max(minutes, 1), MAX_DEFAULT_MINUTES))
