"""A command's DATA: a data set's name, or a user's file with the options for reading it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pcnum
from pcnum.datasets import DATASETS
from pcnum.datasets.catalog import canonical_name
from pcnum.io.tables.labels import GREY_LEVELS

Source = Annotated[str, Argument(help=f"A CSV, NPY, NPZ or IDX file, or one of {', '.join(DATASETS)}.")]
Header = Annotated[int | None, Option(help="The line of a CSV file's header, or 0 for none. By default it is found.")]
Separator = Annotated[str | None, Option(help="A CSV file's separator. By default it is found.")]
Decimal = Annotated[str | None, Option(help="A CSV file's decimal mark: a point or a comma.")]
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


@dataclass(frozen=True)
class Reading:
    """The options of `read_data`, as a command was given them."""

    header: int | None
    separator: str | None
    decimal: str | None
    array: str | None
    missing: list[str] | None = None
    drop: list[str] | None = None
    unseen: str = "error"
    categories: int | None = None
    match_case: bool | None = None
    real: list[str] | None = None

    def read(self, source: str, circuit: pcnum.Circuit | None = None) -> pcnum.Data:
        """A file, or a data set's images: the test images if they are for a circuit, and else the training images."""
        table: str | pcnum.Data = source
        if is_named(source):
            dataset = pcnum.load_dataset(source)
            images = dataset.train.x if circuit is None else dataset.test.x
            table = pcnum.Data(images, None, pcnum.Columns(), GREY_LEVELS, dataset.label)
        return pcnum.read_data(
            table,
            circuit,
            header=self.header,
            separator=self.separator,
            decimal=self.decimal,
            missing=self.missing,
            drop=self.drop or (),
            match_case=self.match_case,
            categories=self.categories,
            real=self.real or (),
            unseen=self.unseen,
            array=self.array,
        )
