"""What the commands share: options, the reading of DATA, and the check of what they may write."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pcnum
from pcnum.arithmetic.precision import dtype_name
from pcnum.circuit.files import StrPath
from pcnum.datasets import DATASETS
from pcnum.datasets.catalog import canonical_name
from pcnum.io.tables.labels import GREY_LEVELS

SCHEMES: dict[str, pcnum.Scheme] = {
    scheme.name: scheme for scheme in (*pcnum.SCHEMES, pcnum.PowerOfTwo(compensated=False), pcnum.ExtendedRange())
}
DTYPE_NAMES = ", ".join(map(dtype_name, pcnum.DTYPES)) + ", e4m3, e5m2, or a format such as 'Posit(16, 1)'"

Device = Annotated[str, Option(help="cpu or cuda.")]
PathName = Annotated[str, Option("--path", help="plain, fast, or auto for the fast one where it exists.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress bar.")]

DataName = Annotated[str, Argument(help=f"A CSV, NPY, NPZ or IDX file, or one of {', '.join(DATASETS)}.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file of your own, or a circuit, that is in the way.")]
Output = tuple[Path | None, Callable[[Path], bool]]
"""A file to write, if it was asked for, and whether one that is already there may go."""


def scheme_named(name: str) -> pcnum.Scheme:
    for known, scheme in SCHEMES.items():
        if known.lower() == name.lower():
            return scheme
    raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")


def is_named(source: str) -> bool:
    """True for a data set's name, unless a file has it."""
    if Path(source).is_file():
        return False
    try:
        return bool(canonical_name(source))
    except ValueError:
        raise FileNotFoundError(f"{source} is neither a file nor one of {', '.join(DATASETS)}") from None


@dataclass(frozen=True)
class DataOptions:
    """The options of `read_data` that every command with DATA has."""

    header: Annotated[int | None, Option(help="A CSV file's header line, or 0 for none. By default, found.")] = None
    separator: Annotated[str | None, Option(help="A CSV file's separator. By default, found.")] = None
    decimal: Annotated[str | None, Option(help="A CSV file's decimal mark: a point or a comma.")] = None
    missing: Annotated[list[str] | None, Option(help="A missing cell's mark, in place of NA and ?; repeat it.")] = None
    drop: Annotated[list[str] | None, Option(help="A column to leave out, by name or else from 0; repeat it.")] = None
    array: Annotated[str | None, Option(help="Which array of an NPZ file.")] = None
    unseen: Annotated[str, Option(help="What a label is that the circuit does not know: error or missing.")] = "error"

    def read(self, source: str, circuit: pcnum.Circuit | None = None, **changes: Any) -> pcnum.Data:
        """A file, or a data set's images: the test images if they are for a circuit, and else the training images."""
        table: str | pcnum.Data = source
        if is_named(source):
            dataset = pcnum.load_dataset(source)
            images = dataset.train.x if circuit is None else dataset.test.x
            table = pcnum.Data(images, None, pcnum.Columns(), GREY_LEVELS, dataset.label)
        options = {name: value for name, value in (vars(self) | changes).items() if value is not None}
        return pcnum.read_data(table, circuit, **options)


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `DataOptions` in place of the command's first parameter, which then gets them."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(DataOptions).parameters

    def run(**given: Any) -> None:
        command(DataOptions(**{name: given.pop(name) for name in shared}), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def check_outputs(*outputs: Output, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> None:
    """Before any work: no file has two uses, each can be written, and none replaces what the user would miss."""
    used = {Path(path).resolve() for path in inputs if path and Path(path).is_file()}
    for path, is_replaceable in outputs:
        if path is None:
            continue
        file = path.resolve()
        if file in used:
            raise ValueError(f"{path} is given twice, and one use would overwrite the other")
        used.add(file)
        if file.exists() and not file.is_file():
            raise ValueError(f"{path} is a folder or a device; give the name of a file")
        folder = next(parent for parent in file.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise PermissionError(f"cannot write in {folder}")
        if file.exists() and file.stat().st_size and not overwrite and not is_replaceable(path):
            raise ValueError(f"{path} exists, and would be lost; give another name, or --overwrite to replace it")


def never(file: Path) -> bool:
    return False


def is_figure(file: Path) -> bool:
    """Whether matplotlib saved it as `plots.save` does, and its defaults do not: an undated PDF, or a PNG.

    Our PNG files have 240 dpi, and those of earlier releases 120.
    """
    content = file.read_bytes()
    if content.startswith(b"%PDF"):
        return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content
    resolutions = [b"pHYs" + 2 * round(dpi / 0.0254).to_bytes(4) for dpi in (120, 240)]  # pixels a metre, both ways
    is_png = content.startswith(b"\x89PNG") and b"Software\0Matplotlib" in content
    return is_png and any(resolution in content for resolution in resolutions)


def is_claims_page(file: Path) -> bool:
    content = file.read_bytes()
    return content.startswith(b"# Claims") and b"`pcnum claims` writes this page" in content
