"""The numerical referee for probabilistic circuits."""

from pcnum.arithmetic.precision import DTYPES
from pcnum.arithmetic.schemes import SCHEMES, EdgeLogSumExp, Linear, LogSumExp, NoFlo, PowerOfTwo, Scheme, log
from pcnum.datasets import load_dataset
from pcnum.inference import bits_per_dimension, conditional_log_likelihood, layer_values, log_likelihood
from pcnum.model.circuit import Circuit
from pcnum.model.structures import Tree, image_tree, table_tree
from pcnum.reference.certified import Enclosure, certified_log_likelihood
from pcnum.reference.exact import reference_layers, reference_log_likelihood
from pcnum.sampling import impute, sample
from pcnum.training.diagnosis import NonFiniteLoss
from pcnum.training.fit import fit
