"""Renders report.html, a self-contained page, from nothing but the run folder."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from evomerge.atomic import write_atomically
from evomerge.checkpoint.tensors import read_json
from evomerge.errors import InputError, error_context
from evomerge.merge.saved import Blend, Coefficient, LayerPath, SavedMerge, SavedStage
from evomerge.run import figures
from evomerge.run.folder import CANDIDATES, PROGRESS, RESULT, STEPS, read_state
from evomerge.run.history import read_lines

REPORT = "report.html"


def write_report(folder: Path) -> Path:
    """Writes the report of a finished or running search into its run folder, and returns its path."""
    state = read_state(folder)
    result = read_json(folder / RESULT) if state.get("finished") and (folder / RESULT).exists() else None
    steps: tuple[SavedStage, ...] = ()
    with suppress(InputError):  # merge.yaml may be missing or damaged; the search will write it again
        steps = SavedMerge.read(folder / "merge.yaml").stages
    candidates, gradient_steps = read_lines(folder / CANDIDATES), read_lines(folder / STEPS)
    stages, compared = [stage["name"] for stage in state["recipe"]["stages"]], read_lines(folder / PROGRESS)
    page = _TEMPLATES.get_template("report.html").render(
        name=folder.resolve().name,
        result=result,
        panels=list(_panels(result)) if result and result["holdout"] else [],
        candidates=len(candidates),
        # The result's time includes repairs and the verdict, but not the work done before a resumption.
        minutes=max([(result or {}).get("seconds", 0), *(line["elapsed"] for line in candidates + gradient_steps)])
        / 60,
        progress=list(_progress(stages, candidates, gradient_steps, [line for line in compared if "fitness" in line])),
        gains=[line for line in compared if "phase" in line],
        heat_maps=[heat for step in steps if isinstance(step, Blend) for heat in _heat_maps(step)],
        paths=[(step, figures.path(step)) for step in steps if isinstance(step, LayerPath)],
        unchanged=[step for step in steps if step.space == "unchanged"],
        fronts=[_front(stage) for stage in (result["stages"] if result else []) if stage["pareto"]],
    )
    with error_context(f"cannot write to {folder}", OSError):
        write_atomically(folder / REPORT, page)
    return folder / REPORT


def _panels(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a panel of holdout scores for the fitness and for each task, with each interval's place on its scale."""
    holdout, lower = result["holdout"], {task["name"] for task in result["tasks"] if not task["higher_is_better"]}
    models = [holdout["winner"], *holdout["rivals"]]
    tables = [("fitness", "the weighted mean", [(m["fitness"], m["fitness_interval"], m["overall"]) for m in models])]
    for task, metric in holdout["metrics"].items():
        cells = [(m["scores"][task], m["intervals"][task], m["differences"].get(task)) for m in models]
        direction = " (lower is better)" if task in lower else ""
        tables.append((task, f"{metric}{direction}, {holdout['documents'][task]} documents", cells))
    floors = {floor["task"]: floor["floor"] for floor in holdout["floors"]}
    for number, (title, note, cells) in enumerate(tables):
        floor = floors.get(title) if number else None
        known = [value for score, interval, _ in cells for value in (score, *interval, floor) if value is not None]
        low, span = min(known, default=0), max(known, default=0) - min(known, default=0) or 1
        rows = [
            {"name": model["name"], "score": score, "interval": interval, "lead": lead}
            | {"marks": None if None in (score, *interval) else [100 * (v - low) / span for v in (score, *interval)]}
            for model, (score, interval, lead) in zip(models, cells, strict=True)
        ]
        marked = {} if floor is None else {"floor": floor, "floor_at": 100 * (floor - low) / span}
        yield {"title": title, "note": note, "rows": rows} | marked


def _progress(
    stages: list[str], candidates: list[Any], gradient_steps: list[Any], checks: list[Any]
) -> Iterator[tuple[str, str]]:
    """Yields a title and a chart for each stage's gradient steps and for its candidates."""
    for stage in stages:
        for objective in ("likelihood", "divergence"):
            if lines := [line for line in gradient_steps if line["stage"] == stage and objective in line]:
                yield f"{stage}: {len(lines)} gradient steps", figures.gradient_steps(lines, objective)
        if lines := [line for line in candidates if line["stage"] == stage]:
            # Unless all candidates got the same documents, their own fitness would mostly show which ones they got.
            own = [line for line in checks if line["stage"] == stage]
            chart = figures.validation(own) if own else figures.candidates(lines)
            by = " and ".join(sorted(set(lines[0]["ranked_by"].values())))
            yield f"{stage}: {len(lines)} candidates, ranked by {by}", chart


def _heat_maps(blend: Blend) -> Iterator[dict[str, Any]]:
    """Yields a table of models against layers for each of the blend's numeric parameters."""
    tables: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for model, own in (*blend.models.items(), ("all models", blend.parameters)):
        for parameter, coefficient in own.items():
            if not isinstance(coefficient, bool | str):
                tables[parameter][model] = _by_layer(coefficient)
    for parameter, rows in tables.items():
        columns = sorted({c for row in rows.values() for c in row}, key=lambda c: int(c) if c.isdecimal() else -1)
        largest = max(abs(value) for row in rows.values() for value in row.values()) or 1
        yield {
            "title": f"{blend.name}: {parameter} in {blend.method}",
            "columns": columns,
            "rows": rows,
            "largest": largest,
        }


def _by_layer(coefficient: Coefficient) -> dict[str, float]:
    """Returns a coefficient's mean over the tensors of each layer."""
    if not isinstance(coefficient, dict):
        return {"all layers": float(coefficient)}
    values = defaultdict(list)
    for tensor, value in coefficient.items():
        values[tensor.split(".")[1] if tensor.startswith("layers.") else "ends"].append(float(value))
    return {layer: fmean(each) for layer, each in values.items()}


def _front(stage: dict[str, Any]) -> dict[str, Any]:
    """Returns the charts of a stage's Pareto front."""
    if stage["pareto"][0].get("tokens_per_second"):
        return {"stage": stage, "charts": [("fitness against depth", figures.depth_front(stage["pareto"]))]}
    points = [point["scores"] | {"layers in the path": point["layers"]} for point in stage["pareto"]]
    varying = [key for key in points[0] if len({point[key] for point in points}) > 1]
    across, *others = varying if len(varying) > 1 else list(points[0])[:2]
    around = stage.get("sources", {}), stage.get("floors", {})
    charts = [(f"{up} against {across}", figures.front(points, *around, across, up)) for up in others]
    return {"stage": stage, "charts": charts}


def _number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "no score"
    sign, precision = "+" if signed else "", ".3f" if abs(value) < 1e4 else ".3g"
    return f"{value:{sign}{precision}}".replace("-", "−")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {"number": _number, "zip": zip}
