"""The `pcnum` command: options in, library calls, text out."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import pcnum
from pcnum.arithmetic.precision import as_dtype, dtype_name
from pcnum.datasets import DATASETS
from pcnum.files import atomic
from pcnum.kernels import FAST_SCHEMES
from pcnum.limits import whole_number
from pcnum.model.structures import IMAGE_TREES

SCHEMES = {scheme.name: scheme for scheme in (*pcnum.SCHEMES, pcnum.PowerOfTwo(compensated=False))}
DTYPE_NAMES = ", ".join(map(dtype_name, pcnum.DTYPES))
ROOT_COLUMNS = ["scheme", "dtype", "path", "median_error", "max_error", "bound", "worst_gradient", "first_failed_layer"]

Data = Annotated[str, Argument(help=f"One of {', '.join(DATASETS)}.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
PathName = Annotated[str, Option("--path", help="plain, fast, or auto for the fast one where it exists.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress bar.")]
Results = Annotated[Path, Option(help="The folder of result tables.")]
RESULTS = Path("data/results")

app = typer.Typer(
    help="The numerical referee for probabilistic circuits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Suite(StrEnum):
    compare = "compare"
    scaling = "scaling"
    startup = "startup"
    references = "references"
    dropout = "dropout"


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="The file for the trained circuit.")],
    tree: Annotated[str, Option(help=f"One of {', '.join(IMAGE_TREES)}.")] = "neighbor",
    components: int = 64,
    scheme: Annotated[str, Option(help=f"One of {', '.join(SCHEMES)}.")] = "NoFlo",
    dtype: Annotated[str, Option(help=f"One of {DTYPE_NAMES}.")] = "float32",
    lr: float = 0.05,
    batch_size: int = 50,
    epochs: int = 50,
    patience: int = 5,
    validation: Annotated[float, Option(help="The share of images to hold out.")] = 0.05,
    seed: int = 0,
    checkpoint: Annotated[Path | None, Option(help="Saved after every epoch, and resumed from if it exists.")] = None,
    history: Annotated[Path | None, Option(help="A CSV file for the table of epochs.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a circuit that is already at --out.")] = False,
    device: Device = "cpu",
    path: PathName = "auto",
    quiet: Quiet = False,
) -> None:
    """Train a circuit on a data set, by default with the NoFlo paper's recipe."""
    chosen, precision = _scheme(scheme), as_dtype(dtype)
    if out.is_file() and not overwrite:
        raise ValueError(f"{out} exists; give another --out, or --overwrite to replace it")
    _check_outputs(out, checkpoint, table=history)
    images = pcnum.load_dataset(data)
    _, height, width = images.train.x.shape
    circuit = pcnum.Circuit.random(pcnum.image_tree(height, width, tree), components, seed=seed)
    table = pcnum.fit(
        circuit, images.train.x, chosen, lr, batch_size, epochs, patience, validation, seed, dtype=precision,
        device=device, path=path, checkpoint=checkpoint, progress=not quiet, source=images.label,
    )  # fmt: skip
    circuit.notes["trained_on"] = images.label
    circuit.save(out)
    if history:
        pcnum.write_results(table, history)
    print(table[["epoch", "train_bpd", "validation_bpd", "kept", "seconds", "path"]].to_string(index=False))
    log_p = pcnum.log_likelihood(circuit, images.test.x, chosen, precision, device=device, path=path)
    print(f"Test bpd on {images.label}: {pcnum.bits_per_dimension(log_p, circuit.variables):.4f}. Wrote {out}.")


@app.command()
def probe(
    circuit: Annotated[Path, Argument(help="A saved circuit.")],
    data: Data,
    images: Annotated[int, Option(help="How many of the test images, from the first.")] = 8,
    scheme: Annotated[list[str] | None, Option(help=f"Any of {', '.join(SCHEMES)}; repeat it for several.")] = None,
    dtype: Annotated[list[str] | None, Option(help=f"Any of {DTYPE_NAMES}; repeat it for several.")] = None,
    reference: Annotated[str, Option(help="flint, or the much slower mpmath.")] = "flint",
    out: Annotated[Path | None, Option(help="A CSV file for the table of every layer.")] = None,
    figures: Annotated[Path | None, Option(help="A folder for the figures.")] = None,
    device: Device = "cpu",
    path: PathName = "auto",
    quiet: Quiet = False,
) -> None:
    """Measure a circuit's error in every layer. Without --scheme and --dtype, try all that --path has."""
    usual = [name for name in SCHEMES if path != "fast" or type(SCHEMES[name]) in FAST_SCHEMES]
    schemes = [_scheme(name) for name in scheme or usual]
    dtypes = [as_dtype(name) for name in dtype or (["float32"] if path == "fast" else DTYPE_NAMES.split(", "))]
    loaded, source = pcnum.Circuit.load(circuit), pcnum.load_dataset(data)
    _check_outputs(circuit, figures and figures / "error-by-layer.png", table=out)
    x = source.test.x[: whole_number("--images", images, most=len(source.test.x))]
    found = pcnum.examine(
        loaded, x, schemes, dtypes, device=device, path=path, reference=reference, source=source.label,
        progress=not quiet,
    )  # fmt: skip
    if out:
        pcnum.write_results(found.layers, out)
    print(f"Error of log p in nats, on {len(x):,} test images of {source.label}, against {reference}")
    worst = found.layers.groupby(["scheme", "dtype"], sort=False)["gradient_error"].max().to_numpy()
    summary = found.root.assign(worst_gradient=worst)
    print(summary[ROOT_COLUMNS].to_string(index=False, float_format="{:.2g}".format).replace("<NA>", "none"))
    if figures:
        from pcnum import plots

        plots.save(plots.error_by_layer(found.layers), figures / "error-by-layer.png")
        plots.save(plots.error_by_layer(found.layers, local=True), figures / "local-error-by-layer.png")
        for name in found.variables["dtype"].unique():
            plots.save(plots.error_map(found.variables, name), figures / f"error-map-{name}.png")


@app.command()
def bench(
    suite: Annotated[Suite, Argument(help="What to measure.")] = Suite.compare,
    out: Annotated[Path | None, Option(help="The CSV file to write; by default bench-SUITE.csv.")] = None,
    components: Annotated[int | None, Option(help="One size, in place of the usual ones.")] = None,
    repeats: Annotated[int, Option(help="Timed turns for each contestant, in compare, scaling and dropout.")] = 5,
    noise: Annotated[bool, Option("--noise", help="Use uniform noise for images, in compare.")] = False,
    cirkit: Annotated[bool, Option(help="Include libcirkit in compare, if it is installed.")] = True,
    compile_cirkit: Annotated[bool, Option(help="Also try cirkit under torch.compile, which takes minutes.")] = False,
    device: Device = "cpu",
    quiet: Quiet = False,
) -> None:
    """Time the fast path against the plain one, libcirkit and the machine's limits. Run it on an idle machine."""
    from pcnum import bench

    out = out or Path(f"bench-{suite}.csv")
    _check_outputs(table=out)
    size = 64 if components is None else components
    if suite is Suite.compare:
        sizes = [64, 256] if components is None else [components]
        table = bench.benchmark(
            step_components=sizes, evaluation_components=sizes[:1], memory_components=sizes[-1:], repeats=repeats,
            noise=noise, cirkit=cirkit, compile_cirkit=compile_cirkit, device=device, progress=not quiet,
        )  # fmt: skip
    elif suite is Suite.scaling:
        table = bench.scaling(components=size, repeats=repeats, device=device, progress=not quiet)
    elif suite is Suite.dropout:
        sums = [5, 10, 20] if components is None else [components]
        table = bench.dropout_speed(sums, repeats=repeats, device=device, progress=not quiet)
    elif suite is Suite.startup:
        table = bench.startup(components=size, device=device, progress=not quiet)
    else:
        table = bench.references(components=size, progress=not quiet)
    pcnum.write_results(table, out)
    print(f"{bench.render(table)}\n\nWrote {out}.")


@app.command()
def sweep(
    profile: Annotated[str, Argument(help="quick, full or paper.")],
    results: Annotated[
        Path | None, Option(help="The tables' folder: data/results, or build/results for quick.")
    ] = None,
    work: Annotated[Path, Option(help="The folder for checkpoints and trained circuits.")] = Path("build/runs"),
    study: Annotated[str | None, Option(help="Only one paper's jobs: noflo or tdi.")] = None,
    table: Annotated[list[str] | None, Option(help="Only the jobs for this table; repeat it for several.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Only the jobs on this data set; repeat it for several.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate the time of what is left, and record nothing.")
    ] = False,
    device: Device = "cpu",
    quiet: Quiet = False,
) -> None:
    """Run the papers' experiments that are not yet in the results. If killed, the same command goes on."""
    from pcnum.experiments import profiles, sweep

    results = results or Path("build/results" if profile == "quick" else RESULTS)
    if profile == "quick" and results.resolve() in (RESULTS.resolve(), sweep.RECORDED):
        raise ValueError(f"{results} holds the recorded results, which a quick run never changes; give another folder")
    hardware = pcnum.describe(device)
    planned = profiles.select(profile, device, study=study, tables=table or (), datasets=dataset or ())
    todo = sweep.unfinished(planned, results)
    print(f"{len(todo):,} of {len(planned):,} jobs are not yet in {results}.")
    if dry_run:
        hours = profiles.estimate(todo, device)
        if len(hours):
            print(hours.to_string(index=False, float_format="{:,.2f}".format))
        likely, most = hours["hours"].sum(), hours["hours_at_most"].sum()
        print(f"Training takes about {likely:,.1f} hours, and at most {most:,.1f}, on {hardware}.")
        return
    possible, reasons = profiles.with_data(todo)
    for reason in reasons:
        print(reason, file=sys.stderr)
    performed = sweep.sweep(possible, results, sweep.Place(work, device, progress=not quiet))
    elsewhere = len(possible) - len(performed)
    print(f"Performed {len(performed):,}." + (f" Other processes took {elsewhere:,}." if elsewhere else ""))
    if reasons:
        raise FileNotFoundError(f"{len(todo) - len(possible):,} jobs were not run, for want of their data")


@app.command()
def figures(
    results: Results = RESULTS,
    out: Annotated[Path | None, Option(help="The folder: figures, or build/figures for other results.")] = None,
) -> None:
    """Redraw every figure from the results, as PNG and PDF."""
    from pcnum.gallery import redraw

    recorded = results.resolve() == RESULTS.resolve()
    out = out or Path("figures" if recorded else "build/figures")
    for name, drawn in redraw(results, out, conclusions=recorded):
        print(f"Wrote {out / name}.png and .pdf" if drawn else f"Left out {name}: not run")


@app.command()
def claims(
    results: Results = RESULTS, out: Annotated[Path | None, Option(help="A Markdown file to write.")] = None
) -> None:
    """Set each claim of the two papers beside the results."""
    from pcnum.experiments.page import TITLE, page

    if not results.is_dir():
        raise FileNotFoundError(f"there is no folder of results at {results}")
    if out is None:
        print(page(results), end="")
        return
    if out.exists() and not out.read_bytes().startswith(TITLE.encode()):
        raise ValueError(f"{out} exists and is not a claims page, so one will not replace it")
    with atomic(out) as temporary:
        temporary.write_text(page(results), encoding="utf-8")


def _scheme(name: str) -> pcnum.Scheme:
    for known, scheme in SCHEMES.items():
        if known.lower() == name.lower():
            return scheme
    raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")


def _check_outputs(*paths: Path | None, table: Path | None) -> None:
    """Before any long work: no file has two uses, each has a folder, and a table replaces only a table."""
    files = [path.resolve() for path in (*paths, table) if path]
    for file in files:
        if files.count(file) > 1:
            raise ValueError(f"{file} is given twice, and one use would overwrite the other")
        if file.is_dir():
            raise ValueError(f"{file} is a folder; give the name of a file")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() and not os.access(file.parent, os.W_OK):
            raise PermissionError(f"cannot write in {file.parent}")
    if table and table.exists() and table.suffix.lower() != ".csv":
        raise ValueError(f"{table} exists and is not a .csv file, so a table will not replace it")


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"pcnum: {error}")
