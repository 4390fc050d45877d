"""Loads a recipe from an evomerge file, a mergekit-evolve config or a mapping."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.config.validation import Validation
from evomerge.config.yaml_file import YamlFile, read_yaml
from evomerge.recipe.mergekit.evolve import EVOLVE_KEY, EvolveConfig
from evomerge.recipe.recipe import Recipe


def open_recipe(given: Path | Mapping[str, Any], task_path: Path | None = None) -> Validation[Recipe]:
    """Reads a recipe and returns its validation. `task_path` overrides the recipe's folder of lm-eval tasks."""
    if isinstance(given, Mapping):
        file = YamlFile("the recipe", Path.cwd(), json.loads(json.dumps(dict(given), default=str)))
    else:
        file = read_yaml(given, last_key_wins_with=EVOLVE_KEY)
    if EVOLVE_KEY in file.content:
        file = YamlFile(
            f"{file.name}, as a recipe,", file.folder, Validation(EvolveConfig, file).validated().as_recipe()
        )
    if task_path is not None and isinstance(file.content.get("fitness"), dict):
        file.content["fitness"]["task_path"] = str(task_path.resolve())
    return Validation(Recipe, file)
