"""Draws the report's charts, each as an SVG data URI that the page embeds."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np

from evomerge.merge.saved import LayerPath

Line = dict[str, Any]
COLOURS = ("#0b62a4", "#d9730d", "#2f8f5b", "#a23e8c", "#7a6a00", "#5b6770")
Scores = Mapping[str, float]  # by task
_FLOOR_COLOUR = "#c0392b"
_MAX_DOTS = 1500
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "evomerge",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a949c",
    "legend.frameon": False,
}


def candidates(lines: Sequence[Line]) -> str:
    """Returns a chart of each candidate's fitness, and each generation's median, against time."""
    scored = [line for line in lines if line["fitness"] is not None]
    with _chart("minutes of work", "fitness") as (axes, image):
        dots = scored[:: 1 + len(scored) // _MAX_DOTS]
        axes.plot(*_against_time(dots, "fitness"), ".", color=COLOURS[0], alpha=0.35, label="a candidate")
        generations = [list(each) for _, each in groupby(scored, lambda line: line["generation"])]
        medians = [np.median([line["fitness"] for line in each]) for each in generations]
        axes.plot([each[-1]["elapsed"] / 60 for each in generations], medians, "-", color=COLOURS[1], label="median")
        axes.figure.legend(loc="outside upper right", ncols=2)
    return image()


def validation(lines: Sequence[Line]) -> str:
    """Returns a chart of the fitness of the optimiser's best guess, on documents that stay the same."""
    with _chart("candidates", "fitness on the same documents") as (axes, image):
        axes.plot(*([line[key] for line in lines] for key in ("candidates", "fitness")), "o-", color=COLOURS[0])
        axes.locator_params(axis="x", integer=True)
    return image()


def gradient_steps(lines: Sequence[Line], objective: str) -> str:
    """Returns a chart of each gradient step's objective, and its moving average, against time."""
    labels = {"likelihood": "log-likelihood of the answers", "divergence": "divergence from the teachers"}
    with _chart("minutes of work", labels[objective]) as (axes, image):
        minutes, values = _against_time(lines, objective)
        axes.plot(minutes, values, ".", color=COLOURS[0], alpha=0.35, label="a step")
        means = [np.mean(values[max(0, end - 9) : end + 1]) for end in range(len(values))]
        axes.plot(minutes, means, color=COLOURS[1], label="mean of the last ten")
        axes.figure.legend(loc="outside upper right", ncols=2)
    return image()


def path(route: LayerPath) -> str:
    """Returns a chart of a data-flow merge's layer path, as in Evolutionary Optimization of Model Merging Recipes.

    A marker's height is the layer, its colour is the model, and its size is the scale of the layer's input.
    """
    with _chart("step of the path", "layer in its model") as (axes, image):
        axes.plot([hop.layer for hop in route.path], color="#c5ccd2", zorder=1)
        names, handles = list(dict.fromkeys(hop.model for hop in route.path)), []
        for number, name in enumerate(names):
            steps, hops = zip(*((step, hop) for step, hop in enumerate(route.path) if hop.model == name), strict=True)
            sizes, style = [36 * min(hop.scale, 3) ** 2 for hop in hops], {"color": COLOURS[number % len(COLOURS)]}
            axes.scatter(steps, [hop.layer for hop in hops], sizes, marker="osD^vP"[number % 6], zorder=2, **style)
            handles += axes.plot([], [], "osD^vP"[number % 6], **style)
        axes.locator_params(integer=True)
        axes.figure.legend(handles, [name[:24] for name in names], loc="outside upper right", ncols=3)
    return image()


def front(points: Sequence[Scores], sources: Mapping[str, Scores], floors: Scores, across: str, up: str) -> str:
    """Returns a scatter plot of a Pareto front with the sources and floors, with the score `across` on the x axis."""
    with _chart(across[:40], up[:30]) as (axes, image):
        marks = [(str(number), point, "o", COLOURS[0], (5, 4)) for number, point in enumerate(points, 1)]
        marks += [(name[:20], scores, "x", COLOURS[1], (5, -11)) for name, scores in sources.items()]
        for label, scores, marker, colour, offset in marks:
            if None not in (place := (scores.get(across), scores.get(up))):
                axes.plot(*place, marker, color=colour)
                axes.annotate(label, place, xytext=offset, textcoords="offset points", color=colour)
        for task, draw in ((across, axes.axvline), (up, axes.axhline)):
            if floors.get(task) is not None:
                draw(floors[task], color=_FLOOR_COLOUR, linestyle="--", linewidth=1)
        axes.margins(0.12)
    return image()


def depth_front(points: Sequence[Line]) -> str:
    """Returns a chart of fitness against depth, with each point's parameters and measured speed."""
    with _chart("layers, parameters, and prompt tokens per second", "fitness") as (axes, image):
        depths = [point["layers"] for point in points]
        axes.plot(depths, [point["fitness"] for point in points], "o-", color=COLOURS[0])
        labels = [f"{p['layers']}\n{_short(p['parameters'])}\n{p['tokens_per_second']:,.0f}" for p in points]
        axes.set_xticks(depths, labels)
        axes.margins(0.08, 0.25)
    return image()


def _short(count: int) -> str:
    size, suffix = next((each for each in ((1e9, "B"), (1e6, "M")) if count >= each[0]), (1e3, "K"))
    return f"{count / size:.3g}{suffix}"


def _against_time(lines: Sequence[Line], key: str) -> tuple[list[float], list[float]]:
    return [line["elapsed"] / 60 for line in lines], [line[key] for line in lines]


@contextmanager
def _chart(across: str, up: str) -> Iterator[tuple[Any, Any]]:
    """Yields the axes, and a function that returns the chart's data URI once the block has ended."""
    import matplotlib
    from matplotlib.figure import Figure

    file = io.BytesIO()
    # The browser draws the text, so it does not matter which letters matplotlib's font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((4.8, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel=across, ylabel=up)
        yield axes, lambda: "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
