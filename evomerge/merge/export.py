"""Writing a merge's result as a checkpoint."""

from pathlib import Path

from evomerge.checkpoint.writing import write_checkpoint
from evomerge.merge.builder import Builder
from evomerge.merge.library import Library


def export(library: Library, builder: Builder, folder: Path) -> None:
    model, template = library.result, library.template
    terms = {template.naming.name(key): term for key, term in model.items()}
    write_checkpoint(
        folder,
        {name: term.shape for name, term in terms.items()},
        library.dtype,
        lambda name: builder.build(terms[name]),
        library.config_of(model),
        template.companion_files(),
    )
