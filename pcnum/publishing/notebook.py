"""What the notebooks on the papers share: a live quick run, shown beside the recorded results."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.circuit.hardware import describe
from pcnum.experiments.profiles import select
from pcnum.experiments.recorded import results_in
from pcnum.experiments.sweep import Place, read_table, sweep
from pcnum.io.files import StrPath
from pcnum.publishing import gallery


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
