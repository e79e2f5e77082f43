"""Image data sets: MNIST, Fashion-MNIST, EMNIST, KMNIST, a bundled sample, and four sets of photos. And circuits."""

from pcnum.datasets.catalog import DATASETS
from pcnum.datasets.circuits import CIRCUITS, fetch_circuit
from pcnum.datasets.load import Dataset, Split, load_dataset, load_test_images
from pcnum.datasets.photos import load_photos

__all__ = [
    "CIRCUITS",
    "DATASETS",
    "Dataset",
    "Split",
    "fetch_circuit",
    "load_dataset",
    "load_photos",
    "load_test_images",
]
