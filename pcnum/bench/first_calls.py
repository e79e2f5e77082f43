"""How long a first call takes: in a new process, and of either reference."""

import tempfile
import time
from collections.abc import Sequence

import pandas as pd
import torch

from pcnum.arithmetic.schemes import Scheme
from pcnum.bench.contestants import SCHEMES, Disagreement, Ours, check_entries, label
from pcnum.bench.fresh import first_results, run_fresh
from pcnum.bench.report import stages, stamp
from pcnum.bench.workload import CPU, Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import timed
from pcnum.reference.certified import certified_log_likelihood
from pcnum.reference.exact import reference_log_likelihood


def startup(
    *,
    components: int = 64,
    image_shape: tuple[int, int] = (28, 28),
    batch_size: int = 50,
    scheme: Scheme = SCHEMES[0],
    path: str = "fast",
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Launch a process with an empty kernel cache, then another with the cache that the first one filled.

    `import_s`, `evaluation_s` and `step_s` all count from the launch: until pcnum is imported, until a batch is
    evaluated, and until a step on it is done too. The user's own cache is not touched.

    Args:
        components, image_shape, batch_size: The size of the circuit and of the batch.
        scheme, path: What to start.
        device: "cpu" or "cuda".
        progress: Whether to show a progress bar.
    Returns:
        A row for the empty cache, and one for the filled cache.
    Example:
        >>> len(pcnum.bench.startup(components=2, image_shape=(2, 2), path="plain", progress=False))
        2
    """
    check_entries([scheme], [path])
    batch_size = whole_number("batch_size", batch_size)
    contestant = Ours(Workload(image_shape, components, resolve_device(device, CPU)), path, scheme)
    rows = [{"cache": cache, "batch": batch_size, **label(contestant)} for cache in ("empty", "filled")]
    with tempfile.TemporaryDirectory() as folder:
        env = {"NUMBA_CACHE_DIR": f"{folder}/numba", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for row in stages(rows, lambda row: f"{row['cache']} cache", progress):
            if row["status"] == "ok":
                row |= run_fresh(first_results, contestant, batch_size, time.time(), env=env)
    columns = ["cache", "components", "variables", "parameters", "batch", "contestant", "scheme", "status"]
    frame = pd.DataFrame(rows, columns=[*columns, "import_s", "evaluation_s", "step_s"])
    return stamp(frame, contestant.work.device, image_shape)


def references(
    *,
    components: int = 64,
    image_shape: tuple[int, int] = (28, 28),
    images: Sequence[int] = (1, 8),
    digits: int = 50,
    progress: bool = True,
) -> pd.DataFrame:
    """Time the mpmath reference and the certified one, once each, for each number of `images`. Both use one core.

    `width` is that of the widest enclosure, in nats. Raises `Disagreement` unless each holds the mpmath value.

    Args:
        components, image_shape: The size of the circuit.
        images: The numbers of images to time.
        digits: The references' decimal digits.
        progress: Whether to show a progress bar.
    Returns:
        A row for each number of images.
    Example:
        >>> table = pcnum.bench.references(components=2, image_shape=(2, 2), images=[1], progress=False)
        >>> bool(table["width"].max() < 1e-45)
        True
    """
    work, counts = Workload(image_shape, components), [whole_number("images", count) for count in images]
    if not counts:
        raise ValueError("images must hold at least one number of images")
    circuit, rows = work.circuit(), []
    certified_log_likelihood(Workload((1, 2), 1).circuit(), [[0, 0]], digits)  # so that no time includes an import
    for count in stages(counts, lambda count: f"{count} images", progress):
        x = work.images(count)
        flint_s, enclosures = timed(CPU, certified_log_likelihood, circuit, x, digits)
        mpmath_s, values = timed(CPU, reference_log_likelihood, circuit, x, digits)
        for number, (value, enclosure) in enumerate(zip(values, enclosures, strict=True)):
            if value not in enclosure:
                raise Disagreement(f"mpmath gives {value} for image {number}, which is outside flint's {enclosure}")
        rows.append(
            {
                "components": components,
                "variables": circuit.variables,
                "images": count,
                "digits": digits,
                "mpmath_s": mpmath_s,
                "flint_s": flint_s,
                "speedup": mpmath_s / flint_s,
                "width": float(max(enclosure.width for enclosure in enclosures)),
            }
        )
    return stamp(pd.DataFrame(rows), CPU, image_shape)
