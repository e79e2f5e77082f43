"""The command that times things."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Argument, Option

import pcnum
from pcnum.cli.options import Device, Overwrite, Quiet, check_outputs
from pcnum.io.results import is_results

Suite = StrEnum("Suite", "compare scaling startup references dropout depth sparse trace epoch")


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
    if suite in (Suite.sparse, Suite.trace) and device != "cpu":
        raise ValueError(f"{suite} is timed on the CPU, so leave out --device")
    usual = {Suite.compare: [64, 256], Suite.dropout: [5, 10, 20], Suite.depth: [2]}
    sizes = usual.get(suite, [64]) if components is None else [components]
    size, progress = sizes[0], not quiet
    turns: dict[str, Any] = {"repeats": repeats, "device": device, "progress": progress}
    suites: dict[Suite, Callable[[], pd.DataFrame]] = {
        Suite.compare: lambda: bench.benchmark(
            step_components=sizes,
            evaluation_components=sizes[:1],
            memory_components=sizes[-1:],
            noise=noise,
            cirkit=cirkit,
            compile_cirkit=compile_cirkit,
            **turns,
        ),
        Suite.scaling: lambda: bench.scaling(components=size, **turns),
        Suite.startup: lambda: bench.startup(components=size, device=device, progress=progress),
        Suite.references: lambda: bench.references(components=size, progress=progress),
        Suite.dropout: lambda: pd.concat(
            [
                bench.dropout_speed(sizes, **turns).assign(task="posterior"),
                bench.classifier_step(sizes, **turns).assign(task="step"),
            ]
        ).reset_index(drop=True),
        Suite.depth: lambda: bench.depth_scaling(states=size, progress=progress),
        Suite.sparse: lambda: bench.sparse_speed(
            circuit or (), repeats=repeats, compile_klay=compile_klay, progress=progress
        ),
        Suite.trace: lambda: bench.trace_cost(size, repeats=repeats),
        Suite.epoch: lambda: bench.epoch_cost(size, dataset=dataset, **turns),
    }
    table = suites[suite]()
    pcnum.write_results(table, out)
    print(f"{bench.render(table)}\n\nWrote {out}.")
