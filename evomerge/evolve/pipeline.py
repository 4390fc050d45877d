"""A whole search: the stages in turn, then the verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from evomerge.checkpoint.compatibility import check_same_depth
from evomerge.checkpoint.layer_config import check_movable
from evomerge.checkpoint.output import Output
from evomerge.errors import Fault, Faults, InputError, blaming
from evomerge.evolve.documents import divide
from evomerge.evolve.evolution import CHECK_EVERY, sample_size
from evomerge.evolve.forecast import GRADIENT_COST, Work
from evomerge.evolve.optimizers import OPTIMIZERS
from evomerge.evolve.orders import Aligned, Stacked
from evomerge.evolve.settings import Stage
from evomerge.evolve.stage import StageOutcome, StageSearch, saved_step
from evomerge.evolve.verdict import Verdict, judge
from evomerge.evolve.warm_start import DOCUMENTS_PER_STEP, count_steps
from evomerge.evolve.workbench import Workbench
from evomerge.fitness.marks import Sample
from evomerge.fitness.objective import Objective
from evomerge.fitness.task import Task
from evomerge.merge.blending import freezing
from evomerge.merge.description import Blend, Merge, Step
from evomerge.merge.folding import check_foldable
from evomerge.merge.library import Library

_FINALISTS, _PLAIN_MERGES, _USUAL_POPULATION = 4, 3, 10


@dataclass(frozen=True)
class Agenda:
    stages: Sequence[Stage]
    tasks: Sequence[Task]
    stage_tasks: Mapping[str, Sequence[Task]]
    minutes: float | None
    is_default: bool  # the recipe asks for the default search
    is_output_free: bool  # it does not say whose config or tokenizer the result takes

    @property
    def every_task(self) -> list[Task]:
        return list(dict.fromkeys(task for each in (self.tasks, *self.stage_tasks.values()) for task in each))


@dataclass(frozen=True)
class Findings:
    stages: dict[str, StageOutcome]
    fronts: dict[str, list[Merge]]
    verdict: Verdict | None
    result: Library  # its last model is the one to write


def check_stages(stages: Sequence[Stage], library: Library, faults: Faults) -> None:
    """Finds, from headers alone, what would stop a stage later."""
    routed: set[str] = set()
    for index, stage in enumerate(stages):
        models, subject = stage.models or [], f"stage '{stage.name}'"
        with faults.at("stages", index, "optimizer"):
            if (package := OPTIMIZERS[stage.optimizer].needs) and not find_spec(package):
                raise InputError(f"`optimizer: {stage.optimizer}` needs {package}: run `pip install {package}`")
        with faults.at("stages", index, "start"), blaming(subject):
            if stage.start is not None and (space := saved_step(stage).space) not in (stage.space, "unchanged"):
                raise InputError(f"it searches {stage.space}, but the merge that it starts from is {space}")
        with faults.at("stages", index), blaming(subject):
            if stage.space == "data_flow":
                check_movable(library.config)
                if stage.scaling != "none":
                    check_foldable(library.config["model_type"])
            elif not routed.intersection(models):
                check_same_depth({n: library.sources[n].depth for n in [*models, library.base] if n in library.sources})
        names = [str(key) for key in library.template.tensors]
        for key in ("freeze", "filters"):
            for pattern in getattr(stage, key):
                if not any(freezing([pattern]).search(name) if key == "freeze" else pattern in name for name in names):
                    message = f"no tensor's name contains '{pattern}'; they look like {names[len(names) // 2]}"
                    faults.found.append(Fault(("stages", index, key), message))
        if stage.space == "data_flow" or routed.intersection(models):
            routed.add(stage.name)


def deepest_models(library: Library, agenda: Agenda) -> dict[str, int]:
    """Returns the most layers that each source, and the winner of each stage, can have."""
    depths = {name: len(model.layers) for name, model in library.models.items()}
    for stage in agenda.stages:
        inputs = [depths[name] for name in stage.models or []]
        depths[stage.name] = max(inputs)
        if stage.space == "data_flow":
            is_stacked, most = stage.order == "stacked", stage.max_layers
            order = Stacked(inputs, stage.repeats, most) if is_stacked else Aligned(inputs, 0, most)
            depths[stage.name] = max(*inputs, order.longest)
    return depths


def planned_work(agenda: Agenda, sources: int, device: str) -> list[Work]:
    work = []
    for stage in agenda.stages:
        search, selection = divide(stage, agenda.stage_tasks[stage.name])
        sample = sum(min(len(pool.documents), sample_size(stage, device)) for pool in search)
        open_ended = math.inf if stage.minutes else CHECK_EVERY * _USUAL_POPULATION * (1 if stage.warm_start else 6)
        steps = count_steps(stage, search) * (2 if stage.space == "data_flow" else 1)
        ranked = (stage.candidates or open_ended) * sample + steps * DOCUMENTS_PER_STEP * GRADIENT_COST
        finalists = _FINALISTS + _PLAIN_MERGES * (stage is agenda.stages[-1])
        seconds = 60 * min(stage.minutes or math.inf, (agenda.minutes or math.inf) / len(agenda.stages))
        work.append(
            Work(ranked, finalists * sum(len(each.documents) for each in selection), seconds, not stage.has_budget)
        )
    return [*work, Work(judged=(sources + 2) * sum(len(task.holdout) for task in agenda.tasks))]


def run_search(bench: Workbench, agenda: Agenda) -> Findings:
    whole, outcomes, fronts = bench.clock(60 * (agenda.minutes or math.inf)), {}, {}
    for index, stage in enumerate(agenda.stages):
        clock = bench.clock(min(60 * (stage.minutes or math.inf), whole.left / (len(agenda.stages) - index)))
        rivals = list(plain_merges(bench, stage.name).items()) if agenda.is_default else []
        is_free = agenda.is_output_free and stage is agenda.stages[-1]
        search = StageSearch(bench, stage, agenda.stage_tasks[stage.name], clock)
        outcomes[stage.name] = outcome = search.run(rivals, _published(bench) if is_free else ())
        fronts[stage.name] = [bench.library.describe(point.step) for point in outcome.front]
        bench.library.add(outcome.winner.step)
    library, kept = bench.library, outcome.winner.step.inputs[0] if outcome.winner.is_as_published else None
    if kept:
        library = Library({kept: library.originals[kept]}, Output(dtype=library.output.dtype))
        library.add(outcome.winner.step)
    verdict = _verdict(bench, agenda, kept) if all(task.holdout for task in agenda.tasks) else None
    return Findings(outcomes, fronts, verdict, library)


def _published(bench: Workbench) -> list[str]:
    """The sources that would be scored otherwise with the result's tokenizer. None may cost it its chat template."""
    library = bench.library
    return [
        name
        for name, source in bench.sources.items()
        if source.encoder
        and (library.originals[name].companions.chat_template or not library.template.companions.chat_template)
    ]


def plain_merges(bench: Workbench, name: str) -> dict[str, Step]:
    """What people try before they search."""
    sources, base = bench.models, bench.library.base
    if len(sources) < 2 or len({bench.library.sources[each].depth for each in [*sources, base or sources[0]]}) > 1:
        return {}
    merges = {"plain average": Blend(name=name, method="linear", models={each: {} for each in sources})}
    if base is not None:
        merges["plain sum"] = merges["plain average"].model_copy(update={"method": "task_arithmetic", "base": base})
        halves = {each: {"density": 0.5} for each in sources}
        merges["plain TIES"] = Blend(name=name, method="ties", base=base, parameters={"normalize": True}, models=halves)
    return dict(merges)


def _verdict(bench: Workbench, agenda: Agenda, kept: str | None) -> Verdict:
    """`kept` is the source that won as it was published, if one did."""
    last, library = agenda.stages[-1], bench.library
    bench.progress.begin("choosing the best plain merge")
    bench.crew.prefer(library.models[name] for name in library.sources)
    _, selection = divide(last if last.fitness is None else Stage(name="verdict", space="parameters"), agenda.tasks)
    objective = Objective(agenda.tasks, bench.score_sources(selection))
    plain = plain_merges(bench, last.name)
    tried = dict(zip(plain, bench.score_exactly(list(plain.values()), selection), strict=True))

    bench.progress.begin("scoring the holdout")
    holdout = [Sample(task, tuple(task.holdout)) for task in agenda.tasks]
    rivals = bench.score_sources(holdout)
    if plain:
        best = max(plain, key=lambda name: objective.standing(tried[name]))
        rivals[best] = bench.score_exactly([plain[best]], holdout)[0]
    winner = rivals[kept] if kept else bench.score_exactly(library.steps[-1:], holdout)[0]
    return judge(winner, rivals, tried, objective)
