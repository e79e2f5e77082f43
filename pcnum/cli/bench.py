"""The command that times things."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Argument, Option

import pcnum
from pcnum.cli.options import Device, Quiet
from pcnum.cli.outputs import Overwrite, check_outputs
from pcnum.io.results import is_results


class Suite(StrEnum):
    compare = "compare"
    scaling = "scaling"
    startup = "startup"
    references = "references"
    dropout = "dropout"
    depth = "depth"
    sparse = "sparse"
    trace = "trace"
    epoch = "epoch"


def bench(
    suite: Annotated[Suite, Argument(help="What to measure.")] = Suite.compare,
    out: Annotated[Path | None, Option(help="The CSV file to write; by default bench-SUITE.csv.")] = None,
    components: Annotated[int | None, Option(help="One size, in place of the usual ones.")] = None,
    repeats: Annotated[int, Option(help="Timed turns for each, except in startup, references and depth.")] = 5,
    noise: Annotated[bool, Option("--noise", help="Use uniform noise for images, in compare.")] = False,
    cirkit: Annotated[bool, Option(help="Include libcirkit in compare, if it is installed.")] = True,
    compile_cirkit: Annotated[bool, Option(help="Also try cirkit under torch.compile, which takes minutes.")] = False,
    device: Device = "cpu",
    quiet: Quiet = False,
    circuit: Annotated[list[Path] | None, Option(help="A file for sparse, in place of the published PSDDs.")] = None,
    compile_klay: Annotated[bool, Option(help="Also try KLay under torch.compile, which takes minutes.")] = False,
    *,
    dataset: Annotated[str, Option(help="The images for epoch.")] = "fashion-mnist-sample",
    overwrite: Overwrite = False,
) -> None:
    """Time the fast path against the plain one, libcirkit and the machine's limits. Run it on an idle machine."""
    from pcnum import bench

    out = out or Path(f"bench-{suite}.csv")
    check_outputs((out, is_results), overwrite=overwrite, inputs=circuit or ())
    size = 64 if components is None else components
    if suite is Suite.compare:
        sizes = [64, 256] if components is None else [components]
        table = bench.benchmark(
            step_components=sizes,
            evaluation_components=sizes[:1],
            memory_components=sizes[-1:],
            repeats=repeats,
            noise=noise,
            cirkit=cirkit,
            compile_cirkit=compile_cirkit,
            device=device,
            progress=not quiet,
        )
    elif suite is Suite.scaling:
        table = bench.scaling(components=size, repeats=repeats, device=device, progress=not quiet)
    elif suite is Suite.dropout:
        sums = [5, 10, 20] if components is None else [components]
        tasks: dict[str, Callable[..., pd.DataFrame]] = {
            "posterior": bench.dropout_speed,
            "step": bench.classifier_step,
        }
        parts = [measure(sums, repeats=repeats, device=device, progress=not quiet) for measure in tasks.values()]
        table = pd.concat([part.assign(task=task) for task, part in zip(tasks, parts, strict=True)], ignore_index=True)
    elif suite is Suite.sparse:
        if device != "cpu":
            raise ValueError("sparse times a CPU kernel, so leave out --device")
        table = bench.sparse_speed(circuit or (), repeats=repeats, compile_klay=compile_klay, progress=not quiet)
    elif suite is Suite.trace:
        if device != "cpu":
            raise ValueError("trace is timed on the CPU, so leave out --device")
        table = bench.trace_cost(size, repeats=repeats)
    elif suite is Suite.epoch:
        table = bench.epoch_cost(size, dataset=dataset, repeats=repeats, device=device, progress=not quiet)
    elif suite is Suite.depth:
        table = bench.depth_scaling(states=2 if components is None else components, progress=not quiet)
    elif suite is Suite.startup:
        table = bench.startup(components=size, device=device, progress=not quiet)
    else:
        table = bench.references(components=size, progress=not quiet)
    pcnum.write_results(table, out)
    print(f"{bench.render(table)}\n\nWrote {out}.")
