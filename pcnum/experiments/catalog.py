"""The one list of experiments, from which come the sweep's jobs, the figures, the claims and the site."""

from pcnum.circuit.limits import one_of
from pcnum.experiments import bits, error_by_layer, wild
from pcnum.experiments.experiment import Experiment

STUDIES: dict[str, list[Experiment]] = {
    "precision": [error_by_layer.EXPERIMENT],
    "noflo": [],
    "tdi": [],
    "wild": [wild.EXPERIMENT],
    "bits": [bits.EXPERIMENT],
}
EXPERIMENTS = {experiment.name: experiment for study in STUDIES.values() for experiment in study}


def named(name: str) -> Experiment:
    return EXPERIMENTS[one_of("the figure", name, EXPERIMENTS)]
