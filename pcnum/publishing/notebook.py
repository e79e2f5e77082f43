"""What the notebooks share: a reader's own run of an experiment, shown beside the recorded one."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.files import StrPath, atomic
from pcnum.circuit.hardware import describe
from pcnum.experiments import experiment
from pcnum.experiments.catalog import EXPERIMENTS, named
from pcnum.experiments.checks import CHECKS, DEFAULTS, checked, is_ours, naming
from pcnum.experiments.recorded import results_in
from pcnum.experiments.sweep import Job, Place, origin, perform, record
from pcnum.io.results import write_results
from pcnum.plots.style import COLUMN, PAPER, NothingToDraw, captioned, picture, save, show_in_notebook, titled

__all__ = ["Results", "Yours", "check"]


def _hash_of_code() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {np.__version__}".encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


_CODE = _hash_of_code()  # as it is on import, since a later edit does not change what runs


def check(**parameters: Any) -> dict[str, Any]:
    """Check a notebook's parameters, and spell them as the result tables do. A refusal names all the choices.

    Example:
        >>> pcnum.notebook.check(C=8, DTYPE=torch.float64)
        {'C': 8, 'DTYPE': 'float64'}
    """
    added = {name: test for each in EXPERIMENTS.values() for name, test in each.checks.items()}
    return checked(parameters, added | CHECKS)


class Results(experiment.Results):
    """A folder of result tables: `results["density"]` reads a table, and `results.show("gap")` draws a figure.

    Args:
        folder: The folder. The default is the checkout's `data/results`, seen from `notebooks/`, or else the
            results that come with the package.
        label: The words that begin each figure's caption.
    Example:
        >>> sorted(set(pcnum.notebook.Results()["wild"]["dtype"]))
        ['float16', 'float32', 'float64']
    """

    def __init__(self, folder: StrPath | None = None, label: str = "Recorded") -> None:
        super().__init__(folder or results_in(".."))
        self.label = label

    def show(self, name: str, title: str | None = None) -> Figure | str:
        """Draw the figure that has this name in `figures/`, or give a line that says that its runs are missing.

        A notebook shows the caption below it. A `title` of your own is drawn in the picture, and replaces the caption.
        """
        figure = named(name).figure(self)
        if figure is None:
            return f"{self.label}, {name}: not run"
        captioned(figure, f"{self.label}: {figure.get_suptitle()}")
        return titled(figure, title and f"{self.label}: {title}")

    def table(self, name: str) -> pd.DataFrame | str:
        """The table that goes with a figure, or a line that says that its runs are missing."""
        make = named(name).table
        if make is None:
            others = ", ".join(each.name for each in EXPERIMENTS.values() if each.table)
            raise ValueError(f"the figure {name} has no table; these have one: {others}")
        try:
            return make(self)
        except NothingToDraw:
            return f"{self.label}, {name}: not run"


class SideBySide:
    """Two labelled figures as one picture. If either is wider than a column, the second goes under the first."""

    def __init__(self, sides: Sequence[tuple[str, Figure | str]]) -> None:
        self.figures = [_notice(side) if isinstance(side, str) else side for _, side in sides]
        one, two = (_labelled(figure, label) for figure, (label, _) in zip(self.figures, sides, strict=True))
        narrow = all(figure.get_figwidth() <= COLUMN for figure in self.figures)
        x, y = (one.width + 20, 0) if narrow else (0, one.height + 20)
        both = Image.new("RGB", (max(one.width, x + two.width), max(one.height, y + two.height)), "white")
        both.paste(one, (0, 0))
        both.paste(two, (x, y))
        buffer = io.BytesIO()
        both.save(buffer, format="png")
        self.png = buffer.getvalue()

    def _ipython_display_(self) -> None:
        show_in_notebook(self.png, self.figures)


def _labelled(figure: Figure, label: str) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    image = ImageOps.expand(Image.open(buffer).convert("RGB"), (0, 24, 0, 0), "white")
    ImageDraw.Draw(image).text((4, 2), label, "black", font_size=16)
    return image


def _notice(text: str) -> Figure:
    figure = picture(COLUMN, 0.4)
    figure.text(0.5, 0.5, "not run", ha="center", va="center", color=PAPER)
    return captioned(figure, text)


class Yours(Results):
    """A reader's own results, which start empty: `run` an experiment, and draw it `beside` the recorded one.

    The tables are temporary, and never touch the recorded ones. Trained circuits are kept, and one is used again only
    for the same settings, data, code and hardware. One that a scheme or a job of your own trains is never kept.

    Args:
        device: Where jobs run. The default is a GPU if there is one.
        figures: The folder into which `beside` and `save` write.
        kept: The folder for trained circuits. It may be deleted at any time.
        parameters: The notebook's parameters, such as `C=8`, which are checked at once.
    Example:
        >>> pcnum.notebook.Yours(device="cpu", C=8)["density"].empty
        True
    """

    def __init__(
        self,
        *,
        device: str | None = None,
        figures: StrPath = "../figures/quick",
        kept: StrPath = "../build/kept",
        **parameters: Any,
    ) -> None:
        self.parameters = DEFAULTS | check(**parameters)
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.hardware = naming(describe)("DEVICE", self.device)
        self._temporary, self.figures, self.kept = TemporaryDirectory(), Path(figures), Path(kept)
        super().__init__(self._temporary.name, "Your run")

    def __repr__(self) -> str:
        return f"Your run, on {self.hardware}"

    def run(self, *experiments: str | Job, **parameters: Any) -> None:
        """Run figures' experiments by name, or single jobs. Each job's rows replace its earlier ones.

        Any `parameters` hold for this call alone.

        Example:
            >>> yours = pcnum.notebook.Yours(device="cpu", kept="kept", C=2, SCHEMES=[pcnum.NoFlo()])
            >>> yours.run("error-by-layer", IMAGES=100, PROBED=1)
            >>> set(yours["precision"]["scheme"])
            {'NoFlo'}
        """
        given = self._given(parameters)
        jobs = [
            job for each in experiments for job in ([each] if isinstance(each, Job) else named(each).own_jobs(given))
        ]
        with TemporaryDirectory() as unkept:
            for job in dict.fromkeys(jobs):
                record(job, perform(job, self._place(job, given, unkept)), self.folder)

    def circuit(self, name: str, **parameters: Any) -> Circuit:
        """The circuit of a figure's first job, on your device, which is trained only once. `parameters` as in `run`.

        Its `notes["history"]` has the columns of the table that `fit` returned.
        """
        given = self._given(parameters)
        for job in named(name).own_jobs(given):
            if hasattr(job, "train"):
                with TemporaryDirectory() as unkept:
                    return job.train(self._place(job, given, unkept)).circuit
        raise ValueError(f"the experiment {name} trains no circuit")

    def _given(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return self.parameters | check(**parameters) | {"DEVICE": self.device.partition(":")[0]}

    def _place(self, job: Job, given: dict[str, Any], unkept: str) -> Place:
        """Where the job runs. If code of the reader's own trains its circuit, that goes into the folder `unkept`."""
        code = [job, *(scheme for scheme in given["SCHEMES"] if scheme.name == job.settings.get("scheme"))]
        if all(is_ours(type(each)) for each in code):
            work = self.kept / hashlib.sha256(f"{_CODE} {self.hardware}".encode()).hexdigest()[:12]
        else:
            work = Path(unkept)
        return Place(work, self.device, progress=False, given=given)

    def add(self, table: str, rows: Any, job: Job | None = None) -> None:
        """Put rows that you computed into one of the result tables.

        Args:
            table: The table's name, such as "density". The recorded table of that name shows its columns.
            rows: A data frame, a list of dictionaries, or one dictionary for one row. The column `source` names the
                data in a figure's caption.
            job: A job that only labels the rows: its settings become columns, and it is not run. The rows replace
                that job's earlier ones, or the whole table if there is no job.
        Example:
            >>> yours = pcnum.notebook.Yours()
            >>> yours.add("squares", {"side": 3, "area": 9})
            >>> yours["squares"][["side", "area"]].values.tolist()
            [[3, 9]]
        """
        rows = pd.DataFrame([rows] if isinstance(rows, dict) else rows).reset_index(drop=True)
        rows = rows.assign(**{column: value for column, value in origin(self.device).items() if column not in rows})
        if job is None:
            write_results(rows, self.folder / f"{table}.csv")
            return
        repeated = [column for column in job.settings if column in rows]
        for column in repeated:
            if (rows[column] != job.settings[column]).any():
                raise ValueError(f"the job has {column} = {job.settings[column]!r}, and the rows have another {column}")
        record(job, {table: rows.drop(columns=repeated)}, self.folder)

    def beside(self, name: str, title: str | None = None, *, other: Results | None = None) -> SideBySide:
        """Draw a figure from your results and from the `other` ones, by default the recorded, and save both as a PNG.

        The picture's `figures` are those two. A side that lacks its runs says "not run".
        """
        sides = [self, other or Results()]
        both = SideBySide([(results.label, results.show(name, title)) for results in sides])
        with atomic(self.figures / f"{name}.png") as temporary:
            temporary.write_bytes(both.png)
        return both

    def save(self, name: str, figure: Figure | None = None) -> None:
        """Write your run's figure, or your own `figure`, under that name into the folder `figures`, as a PDF."""
        figure = figure or named(name).figure(self)
        if figure is None:
            raise ValueError(f"your results lack the runs of {name}; call run({name!r}) first")
        save(figure, self.figures / f"{name}.pdf")
