"""What single features cost: the default in training, dropout, sparse and deep circuits, a trace and the references."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.bench.peers import klay_calls
from pcnum.bench.report import stages, stamp
from pcnum.bench.turns import Case, Disagreement, Row, call_fresh, rise_in_memory, take_turns
from pcnum.bench.workload import CPU, DATASET, SIDE, Workload, sample_label
from pcnum.circuit.circuit import Arrays
from pcnum.circuit.files import StrPath
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.datasets.circuits import CIRCUITS
from pcnum.referee.timing import quartiles, timed
from pcnum.reference.truth import DOUBLE_DOUBLE, true_log_likelihood
from pcnum.training.classifier import CrossEntropy, Noise
from pcnum.training.plan import Plan

LEAVES = ("categorical", "gaussian")
BATCH = 200  # the TDI paper's
RECIPES = {  # the start, and the noise. Both run under NoFlo, which is the quickest scheme on the plain path
    "default recipe": ("narrow", Noise(p=0.2, masks="node", hide=0.2, shared=True, leaf_dropout=0)),
    "TDI's recipe": ("tdi", Noise(p=0.2, masks="node", hide=0, shared=False, leaf_dropout=0.2)),
}


def epoch_cost(
    components: int = 64,
    *,
    dataset: str = DATASET,
    repeats: int = 5,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Train one circuit by `NoFlo` and one by the default, an epoch each in turn, with the NoFlo paper's recipe.

    The weights grow peaked and put more rows in doubt, so a late epoch counts too. `dataset` names a set of 28×28
    images, and `repeats` is the number of epochs.

    Returns:
        A row for each. `value` is an epoch's time in ms, with its validation. `over_noflo` is the ratio of the total
        times, and `worst_over_noflo` the largest ratio in one epoch.
    """
    data, target = pcnum.load_dataset(dataset), resolve_device(device, CPU)
    schemes, histories = {"NoFlo": pcnum.NoFlo(), "default": None}, {}

    def train(name: str, x: Tensor, epochs: int, checkpoint: Path | None) -> pd.DataFrame:
        circuit = pcnum.Circuit.random(pcnum.image_tree(SIDE, SIDE), components, init="normal").to(target)
        return pcnum.fit(
            circuit, x, schemes[name], epochs=epochs, patience=epochs, checkpoint=checkpoint, progress=False
        )

    for name in schemes:  # so that no timed epoch compiles
        train(name, data.train.x[:100], 1, None)
    with TemporaryDirectory() as folder:  # The times are fit's own, which leave out the checkpoints between turns.
        for epoch in stages(range(1, whole_number("repeats", repeats) + 1), "epoch {}", progress):
            for name in schemes:
                histories[name] = train(name, data.train.x, epoch, Path(folder, name))
    rows, paper = [], histories["NoFlo"]["seconds"]
    for name, history in histories.items():
        seconds = history["seconds"]
        row = {"task": "epoch", "components": components, "images": len(data.train.x), "contestant": name}
        row |= {"over_noflo": seconds.sum() / paper.sum(), "worst_over_noflo": (seconds / paper).max()}
        rows.append(row | quartiles(seconds.tolist()) | {"bpd": history["validation_bpd"].min()})
    return stamp(pd.DataFrame(rows), target, data.label)


def dropout_speed(
    sums: Sequence[int] = (5, 10, 20),
    *,
    images: int = 2048,
    repeats: int = 5,
    memory: bool = True,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Time the dropout moments and the plain posterior beside 100 passes of Monte Carlo dropout, in float32.

    The circuits are RAT-SPNs with `sums` sums, after a few steps of training. A call takes `images` images.

    Returns:
        A row for each width and contestant. `value` is in ms an image, and `speedup` is Monte Carlo's median over the
        contestant's. With `memory`, `memory_mb` is how far a call takes a fresh process above what it held before.
    """
    target, rows = resolve_device(device, CPU), []
    x, y = _standardised(images, least=16)
    settings: dict[str, Any] = {"p": 0.2, "masks": "node", "root": False, "dtype": torch.float32}
    contestants: dict[str, tuple[Callable[..., Any], Tensor]] = {
        "Monte Carlo": (partial(pcnum.monte_carlo_posterior, passes=100, **settings), x),
        "ignored": (partial(pcnum.dropout_moments, covariance="ignored", **settings), x),
        "plain": (pcnum.posterior, x),
    }
    for name in ("exact", "upper", "lower"):  # These take a few inputs at a time anyway, so a sixteenth is enough.
        contestants[name] = partial(pcnum.dropout_moments, covariance=name, **settings), x[: images // 16].clone()
    for width in stages(list(sums), "{} sums", progress):
        circuit = pcnum.rat_spn(x.shape[1:], sums=width, leaves=width).to(target)
        pcnum.fit_classifier(circuit, x, y, epochs=1, validation=0, progress=False)
        cases = []
        for name, (call, inputs) in contestants.items():
            row = {"sums": width, "contestant": name, "images": len(inputs)}
            cases.append(Case(row, partial(call, circuit, inputs), units=len(inputs)))
        found = take_turns(target, cases, repeats)
        for row, (call, inputs) in zip(found, contestants.values(), strict=True):
            row["speedup"] = found[0]["value"] / row["value"]
            row["memory_mb"] = call_fresh(target, _dropout_memory, call, circuit, inputs) if memory else math.nan
        rows += found
    return stamp(pd.DataFrame(rows), target, sample_label())


def _dropout_memory(call: Callable[..., Any], circuit: pcnum.Circuit, x: Tensor) -> float:
    call(pcnum.rat_spn(4, depth=2, sums=2, leaves=2).to(circuit.device), torch.zeros(1, 4))  # loads the kernels
    return rise_in_memory(circuit.device, lambda: call(circuit, x))["value"]


def _standardised(images: int, least: int = 1) -> tuple[Tensor, Tensor]:
    """The sample's first images and their labels."""
    train = pcnum.load_dataset(DATASET).train
    images = whole_number("images", images, least, len(train.x))
    return (train.x[:images] - train.x.float().mean()) / train.x.float().std(), train.y[:images].long()


def classifier_step(
    sums: Sequence[int] = (5, 10, 20), *, repeats: int = 5, device: str | torch.device = "cpu", progress: bool = True
) -> pd.DataFrame:
    """Time a step of `fit_classifier` on 200 images, for RAT-SPNs with `sums` sums: masks, gradient and update.

    The paths must agree on the first loss. A GPU has only the plain path.

    Returns:
        A row for each width, recipe and path. `value` is in ms, and `vs_plain` is the plain path's median over it.
        That ratio is rough, because the plain step's time varies far more between runs than the kernels' does.
    """
    target, rows = resolve_device(device, CPU), []
    x, y = _standardised(BATCH)
    first_losses: dict[tuple[int, str], float] = {}

    def case(width: int, recipe: str, path: str) -> Case:
        def check(loss: float) -> None:
            plain = first_losses.setdefault((width, recipe), loss)
            if not np.isclose(loss, plain, rtol=1e-3):
                raise Disagreement(f"under the {recipe}, the plain path has the loss {plain}, and the {path} {loss}")

        init, noise = RECIPES[recipe]
        circuit = pcnum.rat_spn(x.shape[1:], sums=width, leaves=width, init=init).to(target)
        unused: dict[str, Any] = dict.fromkeys(("observed", "dtype", "device", "checkpoint", "source"))
        plan = Plan(
            circuit, x, scheme=pcnum.NoFlo(), batch_size=BATCH, epochs=1, validation=0, seed=0, progress=False, **unused
        )
        objective, rng = CrossEntropy(plan, y, noise, 1e-3, 1e-3, False, path), np.random.default_rng(0)
        row = {"sums": width, "contestant": f"{recipe}, {path}", "batch": BATCH}
        return Case(row, partial(objective.step, plan.train_rows, rng), check)

    paths = ("plain", "fast") if target.type == "cpu" else ("plain",)
    for width in stages(list(sums), "steps at {} sums", progress):
        for recipe in RECIPES:
            found = take_turns(target, [case(width, recipe, path) for path in paths], repeats, calls=3)
            rows += [row | {"vs_plain": found[0]["value"] / row["value"]} for row in found]
    return stamp(pd.DataFrame(rows), target, sample_label())


@torch.no_grad()
def sparse_speed(
    files: Sequence[StrPath] = (),
    *,
    rows: int = 1024,
    repeats: int = 5,
    compile_klay: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Time the kernel for sparse circuits on draws from them, on the CPU, beside the plain walk and any installed KLay.

    KLay runs with logarithms in float32, and with probabilities in float64, which underflow below e^-744. It gets one
    literal for each different weight, and blocks of 4, 16 or 64 inputs, whichever is quickest.

    Args:
        files: Circuits for `read_circuit`. KLay needs binary indicators for leaves. By default, the published PSDDs.
        rows: The number of inputs in a call of the kernel. The other contestants are slow, and get at most 64.
        compile_klay: Whether to try KLay under `torch.compile` too, which takes minutes.
    Returns:
        A row for each circuit and contestant. `value` is in ms for 1,000 inputs, `speedup` is the time of KLay's
        quickest setting over it, and `max_error` is in nats, against the certified reference on the first 8 inputs.
    """

    def judge(truth: Any, log_p: Tensor) -> Row:
        errors = truth.error_of(log_p[: len(truth.high)].double().reshape(-1, 1).numpy())
        return {"max_error": np.abs(errors).max()}

    rows, repeats, table = whole_number("rows", rows), whole_number("repeats", repeats), []
    files = files or [pcnum.fetch_circuit(name) for name in CIRCUITS if name.endswith(".psdd")]
    for file in stages([Path(file) for file in files], "{.name}", progress):
        circuit, cases = pcnum.read_circuit(file), []
        x = pcnum.sample(circuit, min(rows, 64))
        calls = {"kernel": partial(circuit, x[torch.arange(rows) % len(x)]), "plain": partial(circuit, x, path="plain")}
        if find_spec("klay"):
            calls |= klay_calls(circuit, x, compile_klay)
        error = partial(judge, true_log_likelihood(circuit, x[:8], None))
        for name, call in calls.items():
            row: Row = {"circuit": file.name, "contestant": name, "images": rows if name == "kernel" else len(x)}
            cases.append(Case(row, call, columns=error, units=row["images"] / 1000))
        found = take_turns(CPU, cases, repeats)
        klay = min((row["value"] for row in found if row["contestant"].startswith("KLay")), default=math.nan)
        table += [row | {"speedup": klay / row["value"]} for row in found]
    return stamp(pd.DataFrame(table), CPU, "Draws from each circuit")


@torch.no_grad()
def trace_cost(components: int = 64, *, repeats: int = 5) -> pd.DataFrame:
    """Time `trace` beside the plain call, for log-sum-exp on a 28×28 circuit and 32 images, on the CPU.

    Every operation pays for Python, so the cost depends on whether the code takes a layer or a region at a time.

    Returns:
        A row for each style of code. `value` is the trace's time in ms, and `over_call` is its ratio to the call's.
    """
    work = Workload((SIDE, SIDE), components)
    circuit, images = work.circuit(), torch.from_numpy(work.images(32)).flatten(1).long()
    arrays = circuit.to_arrays()
    leaves = torch.tensor(arrays[0]).float().log()
    layers = [(torch.tensor(children), torch.tensor(weights).float()) for children, weights in arrays[1]]

    def sums(products: Tensor, weights: Tensor) -> Tensor:
        shift = products.amax(-1, keepdim=True)
        return ((products - shift).exp() @ weights.mT).log() + shift

    def by_layer(x: Tensor) -> Tensor:
        values = leaves[torch.arange(len(leaves))[:, None], :, x.T]
        for children, weights in layers[:-1]:
            padded = torch.cat([values, torch.zeros_like(values[:1])])
            values = torch.cat([values, sums(padded[children].sum(1), weights)])
        return sums(values[layers[-1][0]].sum(1), layers[-1][1])

    def by_region(x: Tensor) -> Tensor:
        values = [table.T[column] for table, column in zip(leaves, x.T, strict=True)]
        for children, weights in layers:
            for row, matrix in zip(children.tolist(), weights, strict=True):
                first, *others = (values[child] for child in row if child >= 0)
                values.append(sums(sum(others, first), matrix))
        return values[-1]

    styles: dict[str, Callable[..., Tensor]] = {
        "a layer at a time": by_layer,
        "a region at a time": by_region,
        "pcnum's plain walk": partial(circuit, scheme=pcnum.LogSumExp(), path="plain"),
    }
    rows = []
    for name, call in styles.items():
        row = {"task": "trace", "components": components, "images": len(images), "contestant": name}
        cases = [Case(row, partial(call, images)), Case(row, partial(pcnum.trace, call, images))]
        plain, traced = take_turns(CPU, cases, repeats)
        rows.append(traced | {"over_call": traced["value"] / plain["value"]})
    return stamp(pd.DataFrame(rows), CPU, sample_label())


def references(
    *,
    components: int = 64,
    image_shape: tuple[int, int] = (28, 28),
    images: Sequence[int] = (1, 8),
    streamed: Sequence[int] = (64, 256),
    digits: int = 50,
    progress: bool = True,
) -> pd.DataFrame:
    """Time the three references and the whole probe, once each. mpmath and flint use one core, and get `digits` digits.

    They spend most of a short call converting the weights. An enclosure without mpmath's value raises `Disagreement`.
    The probe takes `NoFlo` and `LogSumExp` in float32 and float64, with gradients.

    Returns:
        A row for each number of `images`, and one without mpmath for each of `streamed`, whose difference is the cost
        of further images. `width` is that of flint's widest enclosure, in nats.
    """
    work, counts = Workload(image_shape, components), [whole_number("images", count) for count in (*images, *streamed)]
    probe = partial(pcnum.probe, schemes=[pcnum.NoFlo(), pcnum.LogSumExp()], dtypes=[torch.float32, torch.float64])
    circuit, rows = work.circuit(), []
    probe(Workload((1, 2), 1).circuit(), [[0, 0]])  # so that no time has an import
    for count in stages(counts, "{} images", progress):
        x, mpmath_s = work.images(count), math.nan
        flint_s, enclosures = timed(CPU, pcnum.certified_log_likelihood, circuit, x, digits)
        if count in images:
            mpmath_s, values = timed(CPU, pcnum.reference_log_likelihood, circuit, x, digits)
            for number, (value, enclosure) in enumerate(zip(values, enclosures, strict=True)):
                if value not in enclosure:
                    raise Disagreement(f"mpmath gives {value} for image {number}, which is outside flint's {enclosure}")
        setting = {"components": components, "variables": circuit.variables, "images": count, "digits": digits}
        times = {"mpmath_s": mpmath_s, "flint_s": flint_s, "speedup": mpmath_s / flint_s}
        times |= {
            "double_double_s": timed(CPU, _double_double, circuit, x)[0],
            "probe_s": timed(CPU, probe, circuit, x)[0],
        }
        rows.append(setting | times | {"width": float(max(enclosure.width for enclosure in enclosures))})
    return stamp(pd.DataFrame(rows), CPU, sample_label(image_shape))


def _double_double(circuit: pcnum.Circuit, x: np.ndarray) -> None:
    """Every layer's values, with their logarithms and derivatives, which the other two references are not asked for."""
    from pcnum.reference.stream import Reference

    reference = Reference(circuit, DOUBLE_DOUBLE, 140)
    for start in range(0, len(x), 32):
        reference.block(x[start : start + 32].reshape(-1, circuit.variables).astype(np.float64))


def depth_scaling(steps: Sequence[int] = (2_000, 20_000), *, states: int = 2, progress: bool = True) -> pd.DataFrame:
    """Measure every main function once on four inputs of hidden Markov chains, which have a layer for each of `steps`.

    Each chain has a process of its own. Times are the processor's, so other programs disturb them little.

    Returns:
        A row for each kind of leaf, length and operation. `growth` is its `value` over that for the first length, and
        `expected` is what linear growth would make it.
    """
    lengths = [whole_number("steps", length, least=2) for length in steps]
    states, rows = whole_number("states", states), []
    plan = [(leaves, length) for leaves in LEAVES for length in lengths]
    for leaves, length in stages(plan, "{0[0]} chain of {0[1]:,}", progress):
        setting = {"task": f"{leaves} chain", "components": states, "variables": length}
        rows += [setting | row for row in call_fresh(CPU, _measure_chain, leaves, length, states)]
    table = pd.DataFrame(rows)
    table["growth"] = table["value"] / table.groupby(["task", "operation"])["value"].transform("first")
    table["expected"] = table["variables"] / lengths[0]
    return stamp(table, CPU, "random chains and inputs")


def _measure_chain(leaves: str, steps: int, states: int) -> list[Row]:
    """The seconds of each operation, and how far they all raise the process's peak memory."""
    rows: dict[str, Row] = {}

    def time_all(length: int) -> None:
        with TemporaryDirectory() as folder:
            for name, call in chain_operations(leaves, length, states, Path(folder)).items():
                began = time.process_time()
                call()
                rows[name] = {"operation": name, "unit": "s", "value": time.process_time() - began}

    time_all(2)  # so that no measurement includes an import or a compilation
    memory = rise_in_memory(CPU, lambda: time_all(steps))["value"]
    return [*rows.values(), {"operation": "peak memory", "unit": "MB", "value": memory}]


def chain_operations(leaves: str, steps: int, states: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """What is measured, by name."""
    arrays, file = chain(leaves, steps, states), folder / "chain.safetensors"
    circuit, rng = pcnum.Circuit.from_arrays(*arrays).float(), np.random.default_rng(1)
    x = rng.integers(2, size=(4, steps)) if leaves == "categorical" else rng.normal(size=(4, steps))
    calls: dict[str, Callable[[], Any]] = {
        "from_arrays": lambda: pcnum.Circuit.from_arrays(*arrays),
        "to_arrays": circuit.to_arrays,
        "save": lambda: circuit.save(file),
        "load": lambda: pcnum.Circuit.load(file),
        "state dict": lambda: circuit.load_state_dict(circuit.state_dict()),
        "gradient, plain path": lambda: circuit(x, path="plain").sum().backward(),
        "gradient, fast path": lambda: circuit(x, path="fast").sum().backward(),
        "sample": lambda: pcnum.sample(circuit, 4),
        "error_bound": lambda: pcnum.error_bound(circuit, x, pcnum.NoFlo()),
        "mpmath reference": lambda: pcnum.reference_log_likelihood(circuit, x),
        "certified reference": lambda: pcnum.certified_log_likelihood(circuit, x),
        "probe": lambda: pcnum.probe(circuit, x, [pcnum.NoFlo()], [torch.float32]),
        "fit, one epoch": lambda: pcnum.fit(circuit, x, epochs=1, validation=0, progress=False),
    }
    if leaves == "gaussian":
        del calls["gradient, fast path"]
    return calls


def chain(leaves: str, steps: int, states: int) -> Arrays:
    """A random hidden Markov model, as the arguments of `Circuit.from_arrays`. Step t multiplies by variable t."""
    rng = np.random.default_rng(0)
    emissions: Any = rng.dirichlet([5, 5], (steps, states))
    if leaves == "gaussian":
        shape = (steps, states, 1)
        emissions = pcnum.Gaussians(np.arange(steps)[:, None], rng.normal(size=shape), rng.uniform(0.5, 2, shape))
    layers: list[tuple[Any, ...]] = []
    for step in range(steps):
        children = [step, steps + step - 1] if step else [step]
        outputs = 1 if step == steps - 1 else states
        layers.append((np.array([children]), rng.dirichlet([5] * states, (1, outputs))))
    return emissions, layers
