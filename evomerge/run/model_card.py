"""Renders the model card and the merge.yaml that goes with it. Neither holds a local path."""

import math
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from evomerge.checkpoint.lineage import card_data
from evomerge.checkpoint.location import Location
from evomerge.config.yaml_file import to_yaml
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Blend, LayerPath, SavedStage
from evomerge.merge.sources import Sources


def model_card_files(
    graph: MergeGraph,
    summary: dict[str, Any] | None = None,
    adapter_on: Location | None = None,
    adapter_error: float = 0.0,
) -> dict[str, bytes]:
    """Returns the bytes of README.md, merge.yaml and any fitted factors, by file name.

    `summary` is the content of result.json. For an adapter, `adapter_on` is its base model.
    """
    merge = graph.to_saved()
    named = merge.every_location()
    local = {location: name for name, location in reversed(named.items()) if location.path}

    def portable(location: Location) -> Location:
        if location.path is None:
            return location
        return Location.model_construct(path=Path("sources", local[location]), fingerprint=location.fingerprint)

    template = graph.sources.template
    licences = {name: _licence(location, graph.sources) for name, location in named.items()}
    hub_ids = [str(each) for each in ([adapter_on] if adapter_on else named.values()) if each.hub]
    metadata = {
        "library_name": "peft" if adapter_on else "transformers",
        "pipeline_tag": template.writes_text and ("image-text-to-text" if template.vlm else "text-generation"),
        "base_model": list(dict.fromkeys(hub_ids)),
        "base_model_relation": hub_ids and ("adapter" if adapter_on else "merge"),
        "license": set(licences.values()).pop() if len(set(licences.values())) == 1 else None,
        "tags": ["merge", "evomerge"],
    }
    adapter_options = ["--adapter"] if adapter_on else []
    adapter_options += [f"--max-error {math.ceil(adapter_error * 100) / 100}"] if adapter_error else []
    options = [f"--source {shlex.quote(f'{name}=FOLDER')}" for name in reversed(local.values())]
    command = " ".join(["evomerge apply merge.yaml --out rebuilt", *options, *adapter_options])
    text = _TEMPLATES.get_template("card.md").render(
        metadata=Markup(to_yaml({key: value for key, value in metadata.items() if value})),
        sources=named,
        merged=[name for name in merge.sources if name != merge.base] or merge.sources,
        licences=licences,
        steps=map(_step, merge.stages),
        fits=merge.fits,
        summary=summary,
        unchanged=graph.unchanged_source,
        is_adapter=bool(adapter_on),
        adapter_base=adapter_on and local.get(adapter_on),
        adapter_error=f"{adapter_error:.1%}" if adapter_error else None,
        command=Markup(" ".join(command.splitlines())),
        has_local_sources=bool(local),
    )
    return {"README.md": text.encode()} | merge.with_locations(portable).files()


def _licence(location: Location, sources: Sources) -> str | None:
    folders = (source.folder for source in sources.originals.values() if source.location == location)
    data = card_data(next(folders, None) or location.fetch_metadata())
    licence = data.get("license_name") if data.get("license") == "other" else data.get("license")
    return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)


def _step(step: SavedStage) -> str:
    if isinstance(step, Blend):
        return f"{step.name}: {step.method} of {', '.join(step.models)}" + (f", on {step.base}" if step.base else "")
    if isinstance(step, LayerPath):
        return f"{step.name}: a path through {len(step.path)} layers of {', '.join(dict.fromkeys(step.inputs))}"
    return f"{step.name}: {step.model}, unchanged"


def _as_text(value: Any) -> str:
    """Returns the value as text that is escaped for Markdown, unless it is `Markup`."""
    if isinstance(value, Markup):
        return value
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.3f}"
    return re.sub(r"[\\`*\[\]<>|#&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), finalize=_as_text, trim_blocks=True, keep_trailing_newline=True
)
