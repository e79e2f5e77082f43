"""What the notebooks on the papers share: a reader's own run, shown beside the recorded results."""

from functools import partial, update_wrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.hardware import describe
from pcnum.experiments.profiles import select
from pcnum.experiments.recorded import results_in
from pcnum.experiments.sweep import Job, Place, origin, perform, read_table, record, sweep
from pcnum.io.files import StrPath, atomic
from pcnum.io.results import write_results
from pcnum.plots.style import SideBySide
from pcnum.publishing import gallery
from pcnum.publishing.kept import Fit, fit_once, folder_for, is_ours


class Results:
    """A folder of result tables: `results["density"]` reads a table, and `results.show("gap")` draws a figure.

    Args:
        folder: The folder. The default is the checkout's `data/results`, seen from `notebooks/`, or else the
            results that come with the package.
        label: The word that begins each figure's title.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> sorted(set(Results()["slips"]["dataset"]))
        ['fashion-mnist', 'mnist']
    """

    def __init__(self, folder: StrPath | None = None, label: str = "Recorded") -> None:
        self.folder, self.label = Path(folder or results_in("..")), label

    def __getitem__(self, table: str) -> pd.DataFrame:
        return read_table(self.folder, table)

    def show(self, name: str, title: str | None = None) -> Figure | str:
        """Draw a figure from these results, with their label in front of its title.

        Args:
            name: The name of a file in `figures/`, without its suffix.
            title: A title of your own.
        Returns:
            The figure, or a line that says that its runs are missing.
        Example:
            >>> from pcnum.publishing.notebook import Results
            >>> Results(".").show("gap")
            'Recorded, gap: not run'
        """
        figure = gallery.draw(name, self.folder, title=title or None)
        if figure is None:
            return f"{self.label}, {name}: not run"
        figure.suptitle(f"{self.label}: {figure.get_suptitle()}", fontweight="bold")
        return figure


class Live(Results):
    """Results that are computed now, by the `quick` profile's jobs, in a temporary folder.

    Args:
        tables: The names of the tables whose jobs are run.
        figures: The folder into which `show` also saves each figure.
        device: Where the jobs run. The default is a GPU if there is one.
    Example:
        >>> from pcnum.publishing.notebook import Live
        >>> sorted(set(Live("convergence", figures=".", device="cpu")["convergence"]["masks"]))
        ['edge', 'node']
    """

    def __init__(self, *tables: str, figures: StrPath = "../figures/quick", device: str | None = None) -> None:
        self._temporary, self.figures = TemporaryDirectory(), Path(figures)
        super().__init__(self._temporary.name, "Live")
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        sweep(select("quick", self.device, tables=tables), self.folder, Place(self.folder, self.device, progress=False))

    def __repr__(self) -> str:
        return f"A quick run on the bundled sample, on {describe(self.device)}"

    def show(self, name: str, title: str | None = None) -> Figure | str:
        """Draw a figure from the live results, and save it as a PNG file in the folder `figures`.

        Args:
            name: The name of a file in the project's `figures/`, without its suffix.
            title: A title of your own.
        Returns:
            The figure, or a line that says that its runs are missing.
        Example:
            >>> from pcnum.publishing.notebook import Live
            >>> Live("convergence", figures=".", device="cpu").show("gap")
            'Live, gap: not run'
        """
        figure = super().show(name, title)
        if isinstance(figure, Figure):
            plots.save(figure, self.figures / f"{name}.png")
        return figure


class Yours(Results):
    """A reader's own results, which start empty: `add` rows or `run` jobs, and draw them `beside` the recorded ones.

    The tables are temporary, and never touch the recorded ones. Trained circuits are kept.

    Args:
        device: Where jobs run. The default is a GPU if there is one.
        figures: The folder into which `beside` also saves each picture.
        kept: The folder for trained circuits. It may be deleted at any time.
    Example:
        >>> from pcnum.publishing.notebook import Yours
        >>> Yours(device="cpu")["density"].empty
        True
    """

    def __init__(
        self, *, device: str | None = None, figures: StrPath = "../figures/quick", kept: StrPath = "../build/kept"
    ) -> None:
        self._temporary, self.figures, self.kept = TemporaryDirectory(), Path(figures), Path(kept)
        super().__init__(self._temporary.name, "Your run")
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.hardware = describe(self.device)

    def __repr__(self) -> str:
        return f"Your run, on {self.hardware}"

    def remembering(self, fit: Fit) -> Fit:
        """Make a training function that does not train the same circuit twice, even in a later run of the notebook.

        Weights are reused only if the start, the data, every option, pcnum's code and the hardware are the same.
        A call that warns always trains, and so does one with your own scheme, a file, a data frame or a checkpoint.

        Args:
            fit: `pcnum.fit` or `pcnum.fit_classifier`.
        Returns:
            A function with the same arguments and result. It also puts the history into the circuit's `notes`.
        Example:
            >>> from pcnum.publishing.notebook import Yours
            >>> fit = Yours(kept="kept").remembering(pcnum.fit)
            >>> circuit = pcnum.Circuit.random(pcnum.table_tree(2), 2, 2)
            >>> len(fit(circuit, [[0, 1], [1, 1]], epochs=3, validation=0, progress=False))
            3
        """
        return update_wrapper(partial(fit_once, fit, self.kept), fit)

    def add(self, table: str, rows: Any, job: Job | None = None) -> None:
        """Put rows that you computed into one of the result tables.

        Args:
            table: The table's name, such as "density". The recorded table of that name shows its columns.
            rows: A data frame, a list of dictionaries, or one dictionary for one row. The column `source` names the
                data under a figure's title.
            job: A job that only labels the rows: its settings become columns, and it is not run. The rows replace
                that job's earlier ones, or the whole table if there is no job.
        Example:
            >>> from pcnum.experiments.noflo.run import Run
            >>> from pcnum.publishing.notebook import Yours
            >>> yours = Yours()
            >>> yours.add("density", {"test_bpd": 1.5}, Run("mnist", components=8))
            >>> yours["density"][["dataset", "components", "test_bpd"]].values.tolist()
            [['mnist', 8, 1.5]]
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

    def run(self, *jobs: Job, circuit: Circuit | None = None) -> None:
        """Perform jobs of either paper, as `pcnum sweep` would, and add their rows.

        Args:
            jobs: The jobs. Each replaces its earlier rows.
            circuit: A circuit that a `remembering` function trained. The jobs then score it and train nothing, and
                their settings only label the rows. Without it, a job trains its own circuit, which is kept.
        Example:
            >>> from pcnum.experiments.noflo.ablation import Mass
            >>> from pcnum.publishing.notebook import Yours
            >>> yours = Yours(device="cpu", kept="kept")
            >>> yours.run(Mass("fashion-mnist-sample", components=2, max_epochs=1, pixels="2x2", categories=2))
            >>> round(yours["mass"]["total_mass"][0].item(), 5)
            1.0
        """
        if circuit is not None and "history" not in circuit.notes:
            raise ValueError("jobs need the circuit's history, so train it with a function from `remembering`")
        for job in jobs:
            with TemporaryDirectory() as unkept:
                work = folder_for(self.kept, self.device) if is_ours(type(job)) else Path(unkept)
                record(job, perform(job, Place(work, self.device, progress=False, circuit=circuit)), self.folder)

    def beside(self, name: str, title: str | None = None, *, other: Results | None = None) -> SideBySide:
        """Draw one figure twice, from your results and from the recorded ones, and save both as one PNG file.

        Args:
            name: The name of a file in the project's `figures/`, without its suffix.
            title: A title of your own, for both.
            other: The results to compare with. The default is the recorded ones.
        Returns:
            The picture, whose `figures` are yours and the other. A side that lacks its runs says "not run".
        Example:
            >>> from pcnum.publishing.notebook import Yours
            >>> Yours(figures=".").beside("mass").figures[0].get_suptitle()
            'Your run, mass: not run'
        """
        picture = SideBySide(self.show(name, title), (other or Results()).show(name, title))
        with atomic(self.figures / f"{name}.png") as temporary:
            temporary.write_bytes(picture.png)
        return picture
