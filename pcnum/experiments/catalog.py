"""The one list of experiments, from which come the sweep's jobs, the figures, the claims and the site."""

from pcnum.circuit.limits import one_of
from pcnum.experiments import bits, error_by_layer, wild
from pcnum.experiments.experiment import Experiment
from pcnum.experiments.noflo import ablation, cost, density, em, gap, samples, structures, timing, two_columns
from pcnum.experiments.tdi import convergence, flagged, passes, rates, rotation, shift

STUDIES: dict[str, list[Experiment]] = {
    "precision": [error_by_layer.EXPERIMENT],
    "noflo": [
        *(structures.CIRCUIT, structures.TREES, cost.EXPERIMENT, timing.EXPERIMENT, timing.TUNED),
        *(density.EXPERIMENT, em.EXPERIMENT, samples.EXPERIMENT),
        *(ablation.EXPERIMENT, gap.EXPERIMENT, two_columns.EXPERIMENT),
    ],
    "tdi": [
        *(convergence.EXPERIMENT, passes.EXPERIMENT, flagged.FIGURE_1, flagged.FIGURE_3, rates.EXPERIMENT),
        *(rotation.EXPERIMENT, shift.EXPERIMENT),
    ],
    "wild": [wild.EXPERIMENT],
    "bits": [bits.EXPERIMENT],
}
EXPERIMENTS = {experiment.name: experiment for study in STUDIES.values() for experiment in study}


def named(name: str) -> Experiment:
    return EXPERIMENTS[one_of("the figure", name, EXPERIMENTS)]
