"""A command's DATA: a data set's name, or a user's file with the options for reading it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pcnum
from pcnum.datasets import DATASETS
from pcnum.datasets.catalog import canonical_name
from pcnum.io.files import StrPath
from pcnum.io.tables.labels import GREY_LEVELS

Source = Annotated[str, Argument(help=f"A CSV, NPY, NPZ or IDX file, or one of {', '.join(DATASETS)}.")]
Header = Annotated[int | None, Option(help="The line of a CSV file's header, or 0 for none. By default it is found.")]
Separator = Annotated[str | None, Option(help="A CSV file's separator. By default it is found.")]
Missing = Annotated[list[str] | None, Option(help="What marks a missing cell, in place of NA, ? and so on; repeat it.")]
Drop = Annotated[list[str] | None, Option(help="A column to leave out, by name or else from 0; repeat it for several.")]
Array = Annotated[str | None, Option(help="Which array of an NPZ file.")]
Unseen = Annotated[str, Option(help="What a label is that the circuit does not know: error or missing.")]


def is_named(source: str) -> bool:
    """True for a data set's name, unless a file has it."""
    if Path(source).is_file():
        return False
    try:
        return bool(canonical_name(source))
    except ValueError:
        raise FileNotFoundError(f"{source} is neither a file nor one of {', '.join(DATASETS)}") from None


def load_file(path: StrPath, circuit: pcnum.Circuit | None = None, **options: Any) -> pcnum.Data:
    """An option that is None was not given."""
    return pcnum.read_data(path, circuit, **{name: value for name, value in options.items() if value is not None})


def load_named(source: str) -> tuple[pcnum.Data, pcnum.Data]:
    """A data set's training and test images."""
    dataset = pcnum.load_dataset(source)
    train = pcnum.Data(dataset.train.x, None, pcnum.Columns(), GREY_LEVELS, dataset.label)
    return train, replace(train, x=dataset.test.x)
