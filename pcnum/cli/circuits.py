"""The commands for one circuit: train it, score data, probe it, and choose a precision or a format."""

import re
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from typer import Argument, Exit, Option

import pcnum
from pcnum.arithmetic.precision import Dtype, as_format, dtype_name
from pcnum.arithmetic.queries import Query
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import one_of, positive_number, warn, whole_number
from pcnum.circuit.structures import CHOW_LIU, IMAGE_TREES, MAX_LINKED, TABLE_TREES
from pcnum.cli.options import (
    DTYPE_NAMES,
    SCHEMES,
    DataName,
    DataOptions,
    Device,
    Overwrite,
    PathName,
    Quiet,
    check_outputs,
    is_figure,
    is_named,
    never,
    scheme_named,
    with_data_options,
)
from pcnum.io.results import is_results
from pcnum.io.tables import as_arrays
from pcnum.kernels import FAST_SCHEMES
from pcnum.referee.choice import MEASURES
from pcnum.referee.losses import warn_of_losses
from pcnum.referee.narrowest import FAMILIES
from pcnum.training.loop import is_checkpoint_of

ROOT_COLUMNS = ["scheme", "dtype", "path", "median_error", "max_error", "bound", "worst_gradient", "first_failed_layer"]
PROBED_ROWS = 8
Saved = Annotated[Path, Argument(help="A saved circuit, or another program's .psdd, .jpc, .ac or .spn file.")]
Schemes = Annotated[list[str] | None, Option(help=f"Any of {', '.join(SCHEMES)}; repeat it for several.")]
SchemeName = Annotated[
    str | None, Option(help=f"A scheme to study, with its failures: one of {', '.join(SCHEMES)}. By default, none.")
]
DtypeName = Annotated[str, Option(help=f"One of {DTYPE_NAMES}.")]
_FAMILIES = {kind.__name__.lower(): kind for kind in FAMILIES}
_TREES = (
    f"{', '.join((*IMAGE_TREES, CHOW_LIU))} for images; {', '.join((CHOW_LIU, *TABLE_TREES))} for a table. "
    "By default the first."
)


@with_data_options
def train(
    reading: DataOptions,
    data: DataName,
    out: Annotated[Path, Option(help="The file for the trained circuit.")],
    test: Annotated[Path | None, Option(help="A second file, to score the trained circuit on.")] = None,
    tree: Annotated[str | None, Option(help=_TREES)] = None,
    components: Annotated[int, Option(help="The number of components in each region.")] = 64,
    scheme: SchemeName = None,
    dtype: DtypeName = "float32",
    lr: Annotated[float, Option(help="Adam's learning rate.")] = 0.05,
    batch_size: Annotated[int, Option(help="The number of rows in a step. EM likes about 1000.")] = 50,
    epochs: Annotated[int, Option(help="The most passes over the data.")] = 50,
    patience: Annotated[int, Option(help="Stop after so many epochs without a gain on the held-out rows.")] = 5,
    validation: Annotated[float, Option(help="The share of rows to hold out.")] = 0.05,
    seed: Annotated[int, Option(help="The seed of the weights, the held-out rows and the batches.")] = 0,
    checkpoint: Annotated[Path | None, Option(help="Saved after every epoch, and resumed from if it exists.")] = None,
    history: Annotated[Path | None, Option(help="A CSV file for the table of epochs.")] = None,
    overwrite: Overwrite = False,
    categories: Annotated[int | None, Option(help="Give columns of small whole numbers so many categories.")] = None,
    match_case: Annotated[bool | None, Option(help="Whether letter case tells labels apart.")] = None,
    device: Device = "cpu",
    path: PathName = "auto",
    quiet: Quiet = False,
    start: Annotated[str, Option(help="random, or data for weights that favour examples from the rows.")] = "random",
    em: Annotated[bool, Option("--em", help="Train by mini-batch EM, and not by Adam.")] = False,
    smoothing: Annotated[float | None, Option(help="Spread counts over ordered categories, so many wide.")] = None,
    sharing: Annotated[bool, Option("--sharing", help="Share EM's counts between the places of an image.")] = False,
    real: Annotated[list[str] | None, Option(help="A column to give Gaussian leaves; repeat it for several.")] = None,
) -> None:
    """Train a circuit on a file or a data set. With --scheme NoFlo, the defaults are that paper's recipe."""
    chosen, precision = scheme_named(scheme) if scheme else None, as_format(dtype)
    one_of("--start", start, ("random", "data"))
    if sharing and not em:
        raise ValueError("--sharing works on EM's counts, so give --em too")
    band = None if smoothing is None else pcnum.Smoothing(width=positive_number("--smoothing", smoothing))
    resumed = (checkpoint, Path.is_file)  # `fit` refuses any file but this run's checkpoint
    check_outputs((out, never), (history, is_results), resumed, overwrite=overwrite, inputs=(data, test))
    rows = reading.read(data, unseen="error", categories=categories, match_case=match_case, real=real)
    circuit = pcnum.circuit_for(rows, components, tree, seed=seed)
    is_table = rows.x.ndim == 2 and circuit.variables <= MAX_LINKED
    if tree is None and is_table and not (checkpoint and is_checkpoint_of(checkpoint, circuit)):
        circuit = pcnum.circuit_for(rows, components, CHOW_LIU, seed=seed)  # a balanced tree's checkpoint resumes
    held_out = None
    if test or is_named(data):
        held_out = reading.read(str(test or data), circuit, missing=None, drop=None)  # the circuit remembers those
    print(rows, flush=True)
    table = pcnum.fit(
        circuit,
        rows,
        chosen,
        lr,
        batch_size,
        epochs,
        patience,
        validation,
        seed,
        em=pcnum.EM() if em else None,
        smoothing=band,
        sharing=pcnum.Sharing() if sharing else None,
        start="data" if start == "data" else "given",
        dtype=precision,
        device=device,
        path=path,
        checkpoint=checkpoint,
        progress=not quiet,
        source=rows.label,
    )
    circuit.notes["trained_on"] = rows.label
    circuit.save(out)
    if history:
        pcnum.write_results(table, history)
    print(table[["epoch", "train_bpd", "validation_bpd", "kept", "seconds", "path"]].to_string(index=False))
    if held_out is not None:
        log_p = _score(circuit, held_out, chosen, precision, device, path)
        print(f"Test bpd on {_summary(held_out, log_p, circuit)}")
    print(f"Wrote {out}.")


@with_data_options
def score(
    reading: DataOptions,
    circuit: Saved,
    data: DataName,
    out: Annotated[Path | None, Option(help="A CSV file for each row's log p, by its line if DATA is CSV.")] = None,
    scheme: SchemeName = None,
    dtype: DtypeName = "float32",
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Print a circuit's likelihood of a file, or of a data set's test images."""
    check_outputs((out, is_results), overwrite=overwrite, inputs=(circuit, data))
    loaded, rows = _open(circuit, data, reading)
    log_p = _score(loaded, rows, scheme_named(scheme) if scheme else None, as_format(dtype), device)
    if out:
        names = ["log_p"] if loaded.heads == 1 else [f"log_p_{head}" for head in range(loaded.heads)]
        index = pd.RangeIndex(len(rows), name="row") if rows.lines is None else pd.Index(rows.lines, name="line")
        pcnum.write_results(pd.DataFrame(log_p.cpu().numpy(), index, names), out)
    print(f"bpd on {_summary(rows, log_p, loaded)}")


@with_data_options
def probe(
    reading: DataOptions,
    circuit: Saved,
    data: DataName,
    images: Annotated[
        int | None, Option("--images", "--rows", help="How many inputs, from the first; by default up to 8.")
    ] = None,
    scheme: Schemes = None,
    dtype: Annotated[list[str] | None, Option(help=f"Any of {DTYPE_NAMES}; repeat it for several.")] = None,
    reference: Annotated[str, Option(help="double-double, flint or mpmath: each slower.")] = "double-double",
    out: Annotated[Path | None, Option(help="A CSV file for the table of every layer.")] = None,
    figures: Annotated[Path | None, Option(help="A folder for the figures.")] = None,
    device: Device = "cpu",
    path: PathName = "auto",
    quiet: Quiet = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure a circuit's error in every layer. By default, in every dtype and every scheme but ExtendedRange."""
    schemes = [known for name, known in SCHEMES.items() if name != "ExtendedRange"]
    dtypes: list[Dtype] = list(pcnum.DTYPES)
    if path == "fast":
        schemes, dtypes = [known for known in schemes if type(known) in FAST_SCHEMES], [torch.float32]
    if scheme:
        schemes = [scheme_named(name) for name in scheme]
    if dtype:
        dtypes = [as_format(name) for name in dtype]
    titles = ["error by layer", "local error by layer", *(f"error map {dtype_name(each)}" for each in dtypes)]
    pictures = [(_picture(figures, title), is_figure) for title in dict.fromkeys(titles)] if figures else []
    check_outputs((out, is_results), *pictures, overwrite=overwrite, inputs=(circuit, data))
    loaded, rows = _open(circuit, data, reading)
    count = PROBED_ROWS if images is None else whole_number("--images", images, most=len(rows))
    rows = rows[:count]
    found = pcnum.examine(
        loaded,
        rows,
        schemes,
        dtypes,
        device=device,
        path=path,
        reference=reference,
        source=rows.label,
        progress=not quiet,
    )
    if out:
        pcnum.write_results(found.layers, out)
    kind = "test images" if is_named(data) else "rows"
    print(f"Error of log p in nats, on {len(rows):,} {kind} of {rows.label}, against {reference}")
    worst = found.layers.groupby(["scheme", "dtype"], sort=False)["gradient_error"].max().to_numpy()
    summary = found.root.assign(worst_gradient=worst)
    print(summary[ROOT_COLUMNS].to_string(index=False, float_format="{:.2g}".format).replace("<NA>", "none"))
    if figures:
        from pcnum import plots

        plots.save(plots.error_by_layer(found.layers), _picture(figures, "error by layer"))
        plots.save(plots.error_by_layer(found.layers, local=True), _picture(figures, "local error by layer"))
        for name in found.variables["dtype"].unique():
            plots.save(plots.error_map(found.variables, name), _picture(figures, f"error map {name}"))


def _picture(folder: Path, title: str) -> Path:
    return folder / ("-".join(re.findall(r"\w+", title))[:200] + ".png")


@with_data_options
def precision(
    reading: DataOptions,
    circuit: Saved,
    data: DataName,
    tolerance: Annotated[float, Option(help="The largest error of any log p, in nats.")],
    rows: Annotated[int | None, Option(help="Only so many inputs, from the first.")] = None,
    out: Annotated[Path | None, Option(help="A CSV file for the table of times and errors.")] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Find the fastest scheme and dtype within a tolerance on this data. The status is 1 if none is."""
    check_outputs((out, is_results), overwrite=overwrite, inputs=(circuit, data))
    loaded, inputs = _open(circuit, data, reading)
    if rows is not None:
        inputs = inputs[: whole_number("--rows", rows)]
    choice = pcnum.choose_precision(loaded, inputs, tolerance, device=device)
    if out:
        pcnum.write_results(choice.table.assign(source=inputs.label), out)
    print(choice)
    raise Exit(0 if choice else 1)


@with_data_options
def bits(
    reading: DataOptions,
    circuit: Saved,
    data: Annotated[str | None, Argument(help="A data file or set. Without one, a float is proved for all.")] = None,
    *,
    tolerance: Annotated[float, Option(help="The most that the measure may be.")],
    measure: Annotated[
        str, Option(help=f"One of {', '.join(MEASURES)}. Completions fill the missing cells.")
    ] = "largest",
    scheme: Schemes = None,
    family: Annotated[list[str] | None, Option(help=f"Any of {', '.join(_FAMILIES)}; repeat it for several.")] = None,
    rows: Annotated[int, Option(help="At most so many inputs, from the first.")] = 100,
    out: Annotated[Path | None, Option(help="A CSV file for the table of every format that was tried.")] = None,
    figure: Annotated[Path | None, Option(help="A PNG or PDF file for the error against the bits.")] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Find the scheme and the format with the fewest bits within a tolerance. The status is 1 if none is."""
    options: dict[str, Any] = {"schemes": list(map(scheme_named, scheme))} if scheme else {}
    options["families"] = [_FAMILIES[one_of("--family", name.lower(), _FAMILIES)] for name in family or _FAMILIES]
    if figure:
        one_of("the suffix of --figure", figure.suffix.lower(), (".png", ".pdf", ".svg"))
    check_outputs((out, is_results), (figure, is_figure), overwrite=overwrite, inputs=(circuit, data))
    loaded = pcnum.read_circuit(circuit)
    inputs = None if data is None else reading.read(data, loaded)[: whole_number("--rows", rows)]
    choice = pcnum.fewest_bits(loaded, inputs, tolerance, measure=measure, device=device, **options)
    table = choice.table.assign(source="Every input" if inputs is None else inputs.label)
    if out:
        pcnum.write_results(table, out)
    if figure:
        pcnum.plots.save(pcnum.plots.front(table), figure)
    print(choice)
    raise Exit(0 if choice else 1)


def _open(circuit: Path, data: str, reading: DataOptions) -> tuple[pcnum.Circuit, pcnum.Data]:
    loaded = pcnum.read_circuit(circuit)
    return loaded, reading.read(data, loaded)


@torch.no_grad()
def _score(
    circuit: pcnum.Circuit,
    rows: pcnum.Data,
    scheme: pcnum.Scheme | None,
    dtype: Dtype,
    device: str,
    path: str = "auto",
) -> torch.Tensor:
    """The rows' log-likelihoods, with a warning if the scheme lost some, or the circuit rules some out."""
    evidence, circuit = Evidence(circuit, **as_arrays(circuit, rows)), circuit.on(device)
    log_p = Query(circuit, evidence, scheme, dtype, path).run()
    if scheme and warn_of_losses(circuit, evidence, scheme, dtype, log_p=log_p):
        return log_p
    impossible = log_p.isneginf().all(1).nonzero()
    if len(impossible):
        first = int(impossible[0])
        where = f"row {first}" if rows.lines is None else f"line {rows.lines[first]}"
        warn(
            f"the circuit gives probability 0 to {len(impossible):,} of {len(rows):,} rows, first to {where}, "
            "so their log p is truly -inf"
        )
    return log_p


def _summary(rows: pcnum.Data, log_p: torch.Tensor, circuit: pcnum.Circuit) -> str:
    bpd, mean = pcnum.bits_per_dimension(log_p, circuit.variables), float(log_p.detach().mean())
    text = f"{rows.label}: {bpd:.4f}. That is a mean log p of {mean:.4f} nats, over {len(rows):,} rows."
    if circuit.heads > 1:
        text += f" Both are means over the circuit's {circuit.heads:,} heads too."
    if rows.observed is not None:
        missing, cells = int((~rows.observed).sum()), rows.observed.numel()
        text += f" It marginalises the missing cells, {missing:,} of {cells:,}, which count as 0 bits."
    return text
