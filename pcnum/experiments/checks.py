"""The parameters that notebooks share. Each has the same form in all of them."""

from collections.abc import Callable, Mapping
from typing import Any

from pcnum.arithmetic.precision import as_dtype, dtype_name
from pcnum.arithmetic.schemes import SCHEMES, LogSumExp, NoFlo, Scheme, check_scheme
from pcnum.circuit.circuit import check_circuit
from pcnum.circuit.limits import MAX_COMPONENTS, MAX_SEED, one_of, share, whole_number
from pcnum.circuit.structures import IMAGE_TREES
from pcnum.datasets.catalog import SAMPLE, canonical_name
from pcnum.datasets.circuits import BINARY_SETS
from pcnum.datasets.photos import PARTS, PHOTOS

Check = Callable[[str, Any], Any]
"""It takes a parameter's name and value. It returns the value as jobs take it, or raises ValueError."""


def is_ours(kind: type) -> bool:
    """Whether pcnum defines the class. A reader's own code can change without our seeing it."""
    return kind.__module__.split(".")[0] == "pcnum"


def choice(*choices: str) -> Check:
    return lambda name, value: one_of(name, value, choices)


def list_of(check: Check) -> Check:
    """The check of a list that is not empty."""

    def check_each(name: str, values: Any) -> list[Any]:
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"{name} must be a list with at least one entry, not {values!r}")
        return [check(f"each of {name}", value) for value in values]

    return check_each


def naming(convert: Callable[[Any], Any]) -> Check:
    """The check that calls `convert`, and puts the parameter's name before its refusal."""

    def check(name: str, value: Any) -> Any:
        try:
            return convert(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    return check


def dataset_name(name: str) -> str:
    """A data set's name as the jobs spell it."""
    if str(name).lower() in (*PHOTOS, *PARTS, *BINARY_SETS):
        return name.lower()
    try:
        return canonical_name(name)
    except ValueError as error:
        raise ValueError(f"{error}, or for the TDI study svhn, svhn-part or cifar100") from None


def components(name: str, value: Any) -> int:
    return whole_number(name, value, most=MAX_COMPONENTS)


def _schemes(name: str, value: Any) -> list[Scheme]:
    """Rows, colours and kept circuits go by a scheme's name, so no two schemes may share one."""
    schemes = list_of(naming(check_scheme))(name, value)
    names = [scheme.name for scheme in schemes]
    for scheme in schemes:
        borrowed = not is_ours(type(scheme)) and scheme.name in [ours.name for ours in SCHEMES]
        if borrowed or names.count(scheme.name) > 1:
            raise ValueError(f"{name}: the name {scheme.name} is taken; give each scheme's class a name of its own")
    return schemes


CHECKS: dict[str, Check] = {
    "DATASET": naming(dataset_name),
    "IMAGES": lambda name, value: None if value is None else whole_number(name, value),
    "TREE": choice(*IMAGE_TREES),
    "C": components,
    "SIZES": list_of(components),
    "START": choice("normal", "uniform"),
    "SCHEMES": _schemes,
    "DTYPE": naming(lambda value: dtype_name(as_dtype(value))),
    "EPOCHS": whole_number,
    "SEED": lambda name, value: whole_number(name, value, 0, MAX_SEED),
    "P": share,
    "PROBED": whole_number,
    "CIRCUIT": naming(check_circuit),
}
DEFAULTS = {
    "DATASET": SAMPLE,
    "IMAGES": None,
    "TREE": "neighbor",
    "C": 4,
    "SIZES": [4, 8],
    "START": "normal",
    "SCHEMES": [NoFlo(), LogSumExp()],
    "DTYPE": "float32",
    "EPOCHS": 1,
    "SEED": 0,
    "P": 0.2,
    "PROBED": 4,
}


def checked(given: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """The parameters as jobs take them."""
    return {name: checks[one_of("a parameter", name, checks)](name, value) for name, value in given.items()}
