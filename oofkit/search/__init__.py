"""What to train next and what to pick: recipes, plans, the portfolio, the planner and tuning."""

from oofkit.search.desk import Desk
from oofkit.search.picking import Pick
from oofkit.search.plans import Plan
from oofkit.search.recipe import Recipe

__all__ = ["Desk", "Pick", "Plan", "Recipe"]
