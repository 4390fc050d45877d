"""The recipe's JSON Schema, for editors."""

from typing import Any

from evomerge.evolve.optimizers import OPTIMIZERS
from evomerge.merge.methods import METHODS
from evomerge.recipe.recipe import Recipe


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    stage = schema["$defs"]["Stage"]["properties"]
    stage["method"]["enum"], stage["optimizer"]["enum"] = sorted(METHODS), sorted(OPTIMIZERS)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
