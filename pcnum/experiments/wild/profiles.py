"""The jobs on others' circuits and tables. All need files, so only the profile `full` has them."""

from pcnum.datasets.circuits import BINARY_SETS, CIRCUITS
from pcnum.experiments.sweep import Job
from pcnum.experiments.wild.published import Wild
from pcnum.experiments.wild.tables import TableDensity

CHOSEN = (  # on the split `valid`, among about ten settings for each set
    TableDensity("nltcs", 64, batch_size=100, pseudo_count=0.3, max_epochs=30),
    TableDensity("plants", 128, batch_size=100, pseudo_count=0.1, max_epochs=40),
    TableDensity("baudio", 32, batch_size=100, pseudo_count=0.5, max_epochs=40),
    TableDensity("dna", 32, lr=0.02),
    TableDensity("bbc", 32),
)


def jobs(profile: str, device: str = "cpu") -> list[Job]:
    if profile != "full":
        return []
    return [*map(Wild, CIRCUITS), *map(TableDensity, BINARY_SETS), *CHOSEN]
