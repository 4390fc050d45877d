"""Building a saved merge or a mergekit config."""

from collections.abc import Mapping
from pathlib import Path

from evomerge.api.results import Applied
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.writing import check_unused
from evomerge.errors import InputError, blaming, suggestion
from evomerge.merge.builder import Builder
from evomerge.merge.description import Merge
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.library import Library
from evomerge.recipe.mergekit.config import MARK, Config
from evomerge.recipe.mergekit.merge import translate
from evomerge.report.card import papers
from evomerge.settings.reading import Reading
from evomerge.settings.yaml_file import ROOM_FOR_A_MERGE, read_yaml


def apply(
    merge: Path,
    out: Path,
    moved: Mapping[str, Path],
    adapter: bool,
    rank: int | None,
    max_error: float,
    device: str | None,
) -> Applied:
    check_unused(out)
    chosen, library = choose_device(device), open_merge(merge, moved)
    with blaming(f"cannot write {out}", OSError):
        if adapter:
            from evomerge.api.adapting import export_adapter

            return export_adapter(library, chosen, out, rank, max_error)
        export(library, Builder(chosen, library.dtype), out, papers(library))
    return Applied(out)


def open_merge(path: Path, moved: Mapping[str, Path]) -> Library:
    """`path` is a saved merge, the folder that holds one, or a mergekit config."""
    file = read_yaml(path / "merge.yaml" if path.is_dir() else path, untidy_with=MARK, room=ROOM_FOR_A_MERGE)
    if file.content.keys() & {"fitness", "genome"}:
        raise InputError(f"{path} describes a search; run `evomerge search` on it")
    if MARK not in file.content:
        return Library.of_merge(_relocated(Reading(Merge, file).sound(), moved))
    if moved:
        raise InputError("--source is for a saved merge; in a mergekit config, change the path")
    return translate(Reading(Config, file).sound())


def _relocated(merge: Merge, moved: Mapping[str, Path]) -> Merge:
    known = merge.every_location()
    for name in moved.keys() - known.keys():
        raise InputError(f"--source: the merge has no source '{name}'.{suggestion(name, known)}")
    folders = {known[name]: folder for name, folder in moved.items()}

    def relocated(location: Location) -> Location:
        return Location(path=folders[location], fingerprint=location.fingerprint) if location in folders else location

    return merge.with_locations(relocated)
