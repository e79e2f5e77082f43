"""The probe: schemes and dtypes against a reference, in every layer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, as_format, dtype_name, strict
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import describe
from pcnum.circuit.limits import MAX_DIGITS, one_of, whole_number
from pcnum.circuit.notices import warn
from pcnum.referee.measure import Trial
from pcnum.referee.standard import establish
from pcnum.referee.summary import input_table, layer_table, region_table, variable_table
from pcnum.reference.exact import working_bits
from pcnum.reference.inputs import read_inputs
from pcnum.reference.truth import REFERENCES

FEWEST_DIGITS = 25  # fewer would not leave the reference's own error far below float64's


@dataclass(frozen=True, eq=False, repr=False)
class Examination:
    """What `examine` found, as tidy tables. docs/probe.md defines their columns.

    Args:
        layers, regions, variables, inputs: Each has a row for every scheme and dtype, and every one of these.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.examine(circuit, [[1]], [pcnum.Linear()], [torch.float16]).root["failure"].tolist()
        ['none']
    """

    layers: pd.DataFrame
    regions: pd.DataFrame
    variables: pd.DataFrame
    inputs: pd.DataFrame

    @property
    def root(self) -> pd.DataFrame:
        """The rows of `layers` for the last layer: the error of log p itself."""
        return self.layers[self.layers["layer"] == self.layers["layer"].max()].reset_index(drop=True)


def probe(
    circuit: Circuit,
    x: Any,
    schemes: Iterable[Scheme] = SCHEMES,
    dtypes: Iterable[Any] = DTYPES,
    *,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    reference: str = "flint",
    digits: int = 30,
    gradients: bool = True,
    source: str = "unspecified",
    progress: bool = False,
) -> pd.DataFrame:
    """Measure each layer's errors, their bound, and what underflowed.

    Args:
        circuit, x, schemes, dtypes: As in `examine`.
        observed, device, path, reference, digits, gradients, source, progress: Likewise.
    Returns:
        A row for each scheme, dtype and layer: the table `layers` of `examine`.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> table = pcnum.probe(circuit, [[1]], [pcnum.Linear()], [torch.float32, torch.float64])
        >>> table[table["layer"] == 0]["failure"].tolist()
        ['underflow', 'none']
    """
    return examine(
        circuit,
        x,
        schemes,
        dtypes,
        observed=observed,
        device=device,
        path=path,
        reference=reference,
        digits=digits,
        gradients=gradients,
        source=source,
        progress=progress,
    ).layers


def examine(
    circuit: Circuit,
    x: Any,
    schemes: Iterable[Scheme] = SCHEMES,
    dtypes: Iterable[Any] = DTYPES,
    *,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    reference: str = "flint",
    digits: int = 30,
    gradients: bool = True,
    source: str = "unspecified",
    progress: bool = False,
) -> Examination:
    """Compare every value of every layer with the reference, which runs once on the CPU.

    It holds about 80 bytes for each value of each input, and refuses what does not fit in memory.

    Args:
        circuit, x: As in `log_likelihood`.
        schemes, dtypes: Every scheme is examined in every dtype, which may be an emulated format.
        observed, device: As in `log_likelihood`.
        path: "plain", "fast", or "auto" for the one that `log_likelihood` takes. The column `path` says which.
        reference: "flint", or the much slower "mpmath".
        digits: The reference's decimal digits, at least 25.
        gradients: Whether to measure the error of the gradient too.
        source: A label for the data, which is copied into the tables.
        progress: Whether to show progress bars.
    Returns:
        An `Examination`, which holds the tables.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> pcnum.examine(circuit, [[0], [1]], [pcnum.Linear()], [torch.float16]).inputs["error"].tolist()
        [0.0, -inf]
    """
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    one_of("reference", reference, REFERENCES)
    bits = working_bits(whole_number("digits", digits, FEWEST_DIGITS, MAX_DIGITS))
    named = _names([check_scheme(scheme) for scheme in listed(schemes, "schemes")])
    plan = list(product(named, dict.fromkeys(map(as_format, listed(dtypes, "dtypes")))))
    context: dict[str, Any] = {"inputs": len(evidence), "reference": reference, "source": source}
    tables = []
    with torch.inference_mode(False), torch.no_grad():
        circuit = circuit.on(device)
        context |= {"device": circuit.device.type, "hardware": describe(circuit.device)}
        for (_, scheme), dtype in plan:
            choose_evaluator(circuit, scheme, dtype, path)  # a path that does not exist fails before the long wait
        standard = establish(circuit, read_inputs(circuit, x, observed), reference, bits, progress)
        for (name, scheme), dtype in tqdm(plan, "schemes", disable=not progress):
            with strict(circuit.device):
                trial = Trial(
                    circuit, evidence, standard, scheme, dtype, choose_evaluator(circuit, scheme, dtype, path)
                )
                try:
                    readings = trial.readings()
                except ExponentOverflow:
                    far = f"an input is so far from the leaves' means that the exponent of {name} cannot hold it"
                    warn(f"{far}, so the tables have no rows for it in {dtype_name(dtype)}")
                    continue
                layers, regions = layer_table(trial, readings, gradients), region_table(circuit, readings)
            variables = variable_table(circuit, regions["contribution"].to_numpy())
            variables["root_failed"] = layers["failure"].iloc[-1] != "none"
            keys = {"scheme": name, "dtype": dtype_name(dtype), "path": trial.evaluator.path}
            found = (layers, regions, variables, input_table(trial, readings[-1]))
            tables.append([table.assign(**keys, **context)[[*keys, *table, *context]] for table in found])
    if not tables:
        raise ExponentOverflow(f"{far}; probe another scheme")
    return Examination(*(pd.concat(group, ignore_index=True) for group in zip(*tables, strict=True)))


def listed(given: Any, name: str) -> list[Any]:
    """One item stands for a list of one."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"{name} is empty, so there is nothing to run")
    return items


def _names(schemes: Sequence[Scheme]) -> list[tuple[str, Scheme]]:
    """Schemes that share a name are numbered, so that their rows stay apart."""
    seen: Counter[str] = Counter()
    named = []
    for scheme in schemes:
        seen[scheme.name] += 1
        named.append((scheme.name + (f" ({seen[scheme.name]})" if seen[scheme.name] > 1 else ""), scheme))
    return named
