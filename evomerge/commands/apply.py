"""Implements `evomerge apply`, which builds a saved merge or a mergekit config."""

from collections.abc import Mapping
from pathlib import Path

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.writing import check_unused
from evomerge.config.validation import Validation
from evomerge.config.yaml_file import MERGE_SIZE_FACTOR, read_documents
from evomerge.errors import InputError, error_context, suggestion
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.graph import MergeGraph
from evomerge.merge.materializer import Materializer
from evomerge.merge.saved import SavedMerge
from evomerge.merge.scaling import with_scaled_weights
from evomerge.recipe.mergekit.config import MERGEKIT_KEY, MergekitConfig
from evomerge.recipe.mergekit.merge import translate
from evomerge.results import Applied
from evomerge.run.model_card import model_card_files
from evomerge.run.records import summary_of


def apply(
    merge: Path,
    out: Path,
    moved: Mapping[str, Path],
    scale: Mapping[str, float],
    adapter: bool,
    rank: int | None,
    max_error: float,
    device: str | None,
) -> Applied:
    """Writes the merge to `out` as a checkpoint or an adapter. `moved` maps source names to their new folders."""
    check_unused(out)
    chosen, graph = choose_device(device), with_scaled_weights(open_merge(merge, moved), scale)
    with error_context(f"cannot write {out}", OSError):
        if adapter:
            from evomerge.commands.apply_adapter import export_adapter

            return export_adapter(graph, chosen, out, rank, max_error)
        card = model_card_files(graph, None if scale else summary_of(merge))
        export(graph.sources, graph.result, Materializer(chosen, graph.sources.dtype), out, card)
    return Applied(out)


def open_merge(path: Path, moved: Mapping[str, Path]) -> MergeGraph:
    """Returns the merge graph of a saved merge, of the folder that holds one, or of a mergekit config."""
    file, *others = read_documents(
        path / "merge.yaml" if path.is_dir() else path, last_key_wins_with=MERGEKIT_KEY, room=MERGE_SIZE_FACTOR
    )
    if file.content.keys() & {"fitness", "genome"}:
        raise InputError(f"{path} describes a search; run `evomerge search` on it")
    if "experts" in file.content:
        raise InputError(f"{path} is for mergekit-moe, and evomerge does not build mixtures of experts")
    if MERGEKIT_KEY not in file.content and not others:
        return MergeGraph.of_saved(_relocated(SavedMerge.from_yaml(file), moved))
    if moved:
        raise InputError("--source is for a saved merge; in a mergekit config, change the path")
    return translate([Validation(MergekitConfig, each).validated() for each in (file, *others)])


def _relocated(merge: SavedMerge, moved: Mapping[str, Path]) -> SavedMerge:
    known = merge.every_location()
    if unknown := moved.keys() - known.keys():
        name = next(iter(unknown))
        raise InputError(f"--source: the merge has no source '{name}'.{suggestion(name, known)}")
    folders = {known[name]: folder for name, folder in moved.items()}

    def relocated(location: Location) -> Location:
        return Location(path=folders[location], fingerprint=location.fingerprint) if location in folders else location

    return merge.with_locations(relocated)
