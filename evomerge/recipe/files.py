"""Opening what a user gives as a recipe: a file of ours or of mergekit-evolve's, or a mapping."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.recipe.mergekit.evolve import MARK, EvolveConfig
from evomerge.recipe.recipe import Recipe
from evomerge.settings.reading import Reading
from evomerge.settings.yaml_file import YamlFile, read_yaml


def open_recipe(given: Path | Mapping[str, Any], task_path: Path | None = None) -> Reading[Recipe]:
    if isinstance(given, Mapping):
        file = YamlFile("the recipe", Path.cwd(), json.loads(json.dumps(dict(given), default=str)))
    else:
        file = read_yaml(given, untidy_with=MARK)
    if MARK in file.content:
        file = YamlFile(f"{file.name}, as a recipe,", file.folder, Reading(EvolveConfig, file).sound().as_recipe())
    if task_path is not None and isinstance(file.content.get("fitness"), dict):
        file.content["fitness"]["task_path"] = str(task_path.resolve())
    return Reading(Recipe, file)
