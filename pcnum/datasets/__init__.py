"""Image data sets: MNIST, Fashion-MNIST, EMNIST and a bundled sample."""

from pcnum.datasets.catalog import DATASETS
from pcnum.datasets.load import Dataset, Split, load_dataset

__all__ = ["DATASETS", "Dataset", "Split", "load_dataset"]
