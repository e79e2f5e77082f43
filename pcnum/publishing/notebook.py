"""What the notebooks on the papers share: a live quick run, shown beside the recorded results."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.experiments.profiles import select
from pcnum.experiments.recorded import results_in
from pcnum.experiments.sweep import Place, read_table, sweep
from pcnum.files import StrPath
from pcnum.hardware import describe
from pcnum.publishing import gallery


class Results:
    """A folder of result tables, by default the one beside the notebooks. What it shows carries `label`."""

    def __init__(self, folder: StrPath | None = None, label: str = "Recorded") -> None:
        self.folder, self.label = Path(folder or results_in("..")), label

    def __getitem__(self, table: str) -> pd.DataFrame:
        return read_table(self.folder, table)

    def show(self, name: str, title: str | None = None) -> Figure | str:
        """A figure of `pcnum.gallery`."""
        figure = gallery.draw(name, self.folder, **{"title": title} if title else {})
        if figure is None:
            return f"{self.label}, {name}: not run"
        figure.suptitle(f"{self.label}: {figure.get_suptitle()}", fontweight="bold")
        return figure


class Live(Results):
    """Runs the `quick` profile's jobs for some tables, in a temporary folder, and saves what it shows in `figures`."""

    def __init__(self, *tables: str, figures: StrPath = "../figures/quick", device: str | None = None) -> None:
        self._temporary, self.figures = TemporaryDirectory(), Path(figures)
        super().__init__(self._temporary.name, "Live")
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        sweep(select("quick", self.device, tables=tables), self.folder, Place(self.folder, self.device, progress=False))

    def __repr__(self) -> str:
        return f"A quick run on the bundled sample, on {describe(self.device)}"

    def show(self, name: str, title: str | None = None) -> Figure | str:
        figure = super().show(name, title)
        if isinstance(figure, Figure):
            plots.save(figure, self.figures / f"{name}.png")
        return figure
