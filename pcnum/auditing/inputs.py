"""The inputs that an audit adds to the user's: every state if they are few, and else some that are hard."""

import math

import numpy as np

from pcnum.evidence import Evidence
from pcnum.model.circuit import Circuit

MAX_STATES, _MOST_WORK, _MOST_ROWS = 2**16, 2**35, 256


def extra_inputs(circuit: Circuit, evidence: Evidence, seed: int) -> tuple[np.ndarray, bool]:
    """Inputs shaped like the user's, and whether they are all the states."""
    rng, leaves = np.random.default_rng(seed), circuit.leaves.weights().cpu().numpy()
    if not circuit.categories:
        rows = np.nan_to_num(evidence.codes(slice(0, 4)).numpy())
        spread = math.sqrt(np.median(np.split(leaves, 2, 1)[1]))
        x = np.concatenate([rows + far * spread * rng.standard_normal(rows.shape) for far in (1, 4, 16)])
        kind = evidence.x.dtype if evidence.x.dtype.kind == "f" else np.dtype(np.float64)
        return x.astype(kind).reshape(-1, *evidence.x.shape[1:]), False
    # A variable's last categories may be padding, which another library does not have.
    likely = leaves.sum(2)
    counts = circuit.categories - (likely[:, ::-1] > 0).argmax(1)
    work = sum(layer.logits.numel() for layer in circuit.layers)
    every = np.log2(counts).sum() <= math.log2(min(MAX_STATES, _MOST_WORK / work))
    if every:
        x = np.arange(counts.prod())[:, None] // (counts.prod() // counts.cumprod()) % counts
    else:
        turns = np.arange(min(max(circuit.categories, 16), _MOST_ROWS))[:, None].repeat(circuit.variables, 1)
        noise = (rng.permuted(turns, axis=0) + rng.integers(counts)) % counts  # each category of each variable
        real = np.arange(circuit.categories) < counts[:, None]
        rarest = [np.where(kept, likely, np.inf).argmin(1) for kept in (real, likely > 0)]
        x = np.stack([0 * counts, counts - 1, likely.argmax(1), *rarest, *noise])
    fits = (x.astype(evidence.x.dtype) == x).all()
    return x.astype(evidence.x.dtype if fits else np.int64).reshape(-1, *evidence.x.shape[1:]), bool(every)
