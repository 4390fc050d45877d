"""Rebuilding a saved merge."""

from collections.abc import Mapping
from pathlib import Path

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.writing import check_unused
from evomerge.errors import InputError, blaming, suggestion
from evomerge.merge.builder import Builder
from evomerge.merge.description import Merge
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.library import Library


def apply(merge: Path, out: Path, device: str | None = None, moved: Mapping[str, Path] | None = None) -> None:
    """`moved` gives the folders in which some of the sources now lie."""
    saved = read_merge(merge)
    check_unused(out)
    chosen = choose_device(device)
    library = Library.of_merge(_relocated(saved, moved or {}))
    with blaming(f"cannot write {out}", OSError):
        export(library, Builder(chosen, library.dtype), out)


def read_merge(path: Path) -> Merge:
    """`path` is a saved merge, or the run folder that holds one."""
    return Merge.read(path / "merge.yaml" if path.is_dir() else path)


def _relocated(merge: Merge, moved: Mapping[str, Path]) -> Merge:
    for name in moved.keys() - merge.sources.keys():
        raise InputError(f"--source: the merge has no source '{name}'.{suggestion(name, merge.sources)}")
    folders = {merge.sources[name]: folder for name, folder in moved.items()}

    def relocated(location: Location) -> Location:
        base = location.base and relocated(location.base)
        if location in folders:
            return Location(path=folders[location], fingerprint=location.fingerprint, base=base)
        return location.model_copy(update={"base": base})

    return merge.model_copy(update={"sources": {name: relocated(each) for name, each in merge.sources.items()}})
