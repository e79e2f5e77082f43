"""Probabilistic circuits in float32, float64 and less, held against exact references."""

from importlib import import_module
from types import ModuleType

from pcnum import kernels as kernels  # which offers itself to the core
from pcnum.api.functions import (
    audit,
    certified_log_likelihood,
    choose_precision,
    compare_dropout,
    conditional_log_likelihood,
    dropout_moments,
    dropout_posterior,
    dropout_samples,
    error_bound,
    examine,
    fewest_bits,
    fit,
    fit_classifier,
    impute,
    layer_values,
    log_likelihood,
    monte_carlo_posterior,
    most_probable,
    posterior,
    probe,
    probe_moments,
    reference_layers,
    reference_log_likelihood,
    tdi_posterior,
)
from pcnum.arithmetic.completion import sample
from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.formats import E4M3, E5M2, Fixed, Float, Logarithmic, Posit
from pcnum.arithmetic.precision import DTYPES, Precision
from pcnum.arithmetic.queries import bits_per_dimension
from pcnum.arithmetic.rounding import rounding
from pcnum.arithmetic.schemes import SCHEMES, EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme, log
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.columns import Columns
from pcnum.circuit.graph import Graph
from pcnum.circuit.hardware import describe
from pcnum.circuit.leaves import Binomials, Categoricals, Gaussians, Histograms
from pcnum.circuit.ratspn import rat_spn
from pcnum.circuit.structures import Tree, image_tree, table_tree
from pcnum.datasets import fetch_circuit, load_dataset, load_photos
from pcnum.io.circuit_files import read_circuit
from pcnum.io.cirkit import from_cirkit
from pcnum.io.results import read_results, write_results
from pcnum.io.spflow import from_spflow
from pcnum.io.tables import Data, circuit_for, read_data
from pcnum.io.tables.read import DataWarning
from pcnum.referee.audit.report import Finding, Report
from pcnum.referee.choice import Choice
from pcnum.referee.narrowest import Narrowest
from pcnum.referee.probe import Examination
from pcnum.referee.tracing import trace
from pcnum.referee.tracing.report import Culprit, Trace
from pcnum.reference.certified import Enclosure
from pcnum.training.diagnosis import NonFiniteLoss
from pcnum.training.em import EM
from pcnum.training.sharing import Sharing, Smoothing
from pcnum.uncertainty.moments import DropoutMoments
from pcnum.uncertainty.posteriors import Posterior, lognormal_posterior, taylor_posterior

__all__ = [
    "Binomials",
    "Categoricals",
    "Choice",
    "Circuit",
    "Columns",
    "Culprit",
    "DTYPES",
    "Data",
    "DataWarning",
    "DropoutMoments",
    "E4M3",
    "E5M2",
    "EM",
    "EdgeLogSumExp",
    "Enclosure",
    "Examination",
    "ExtendedRange",
    "Finding",
    "Fixed",
    "Float",
    "Gaussians",
    "Graph",
    "Histograms",
    "Linear",
    "LogSumExp",
    "Logarithmic",
    "Narrowest",
    "NoFlo",
    "NonFiniteLoss",
    "Posit",
    "Posterior",
    "PowerOfTwo",
    "Precision",
    "Report",
    "SCHEMES",
    "Scheme",
    "Sharing",
    "Smoothing",
    "Trace",
    "Tree",
    "audit",
    "bits_per_dimension",
    "certified_log_likelihood",
    "choose_precision",
    "circuit_for",
    "compare_dropout",
    "conditional_log_likelihood",
    "describe",
    "dropout_moments",
    "dropout_posterior",
    "dropout_samples",
    "error_bound",
    "examine",
    "fetch_circuit",
    "fewest_bits",
    "fit",
    "fit_classifier",
    "from_cirkit",
    "from_spflow",
    "image_tree",
    "impute",
    "layer_values",
    "load_dataset",
    "load_photos",
    "log",
    "log_likelihood",
    "lognormal_posterior",
    "monte_carlo_posterior",
    "most_probable",
    "posterior",
    "probe",
    "probe_moments",
    "rat_spn",
    "read_circuit",
    "read_data",
    "read_results",
    "reference_layers",
    "reference_log_likelihood",
    "rounding",
    "sample",
    "table_tree",
    "taylor_posterior",
    "tdi_posterior",
    "trace",
    "write_results",
]


_ON_FIRST_USE = {  # since they import matplotlib, or more
    "bench": "pcnum.bench",
    "experiments": "pcnum.experiments",
    "gallery": "pcnum.publishing.gallery",
    "notebook": "pcnum.publishing.notebook",
    "plots": "pcnum.plots",
    "testing": "pcnum.testing",
}


def __getattr__(name: str) -> ModuleType:
    if name in _ON_FIRST_USE:
        return import_module(_ON_FIRST_USE[name])
    raise AttributeError(f"module 'pcnum' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_FIRST_USE})
