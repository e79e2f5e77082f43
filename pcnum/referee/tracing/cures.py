"""Advice for a culprit. It is read off the operations around it, and there is none where no rule is known to apply."""

from pcnum.referee.tracing.blame import Blame
from pcnum.referee.tracing.shadows import Cause, Operation

_NORMAL_TAIL = "Take the small tail directly: torch.special.log_ndtr gives the logarithm of the normal distribution."
_FLOOR = "A floor on a parameter may belong to the model. One on a computed probability adds mass."
_COMPLEMENTS = {
    "exp": "Use torch.expm1, which gives exp(x) - 1.",
    "sigmoid": "Write 1 - sigmoid(x) as torch.sigmoid(-x), and its logarithm as logsigmoid(-x).",
}
_LOGARITHMS = {
    "_linalg_det": "Use torch.linalg.slogdet, which gives the logarithm.",
    "_softmax": "Use torch.log_softmax, which gives the logarithm.",
    "sigmoid": "Use logsigmoid, which gives the logarithm.",
    "erfc": _NORMAL_TAIL,
} | dict.fromkeys(["exp", "mul", "prod", "cumprod"], "Keep logarithms from here on, and add them for a product.")
_SUMS = {"add", "sum", "mean", "mm", "bmm", "mv", "dot"}
_WITH_1 = {"1 + x", "1 - x", "x - 1"}
_DIFFERENCES = {"sub", "rsub", "1 - x", "x - 1"}
_LINEAR = _WITH_1 | _DIFFERENCES | {"add", "mul", "div", "neg", "sum", "mean"}


def cure(cause: Cause, blame: Blame) -> str:
    if advice := _rewrite(cause, blame.shown[cause], blame.ledger.operations):
        return advice
    narrow = dict.fromkeys(str(other.line) for other in blame.standing if blame.shown[other].dtype.itemsize < 4)
    if str(cause.line) in narrow:
        return f"These lines must be float32, and their results too until they are used: {', '.join(narrow)}."
    if cause.symptom in ("cancellation", "rounding", "narrow") and not any(c.is_estimated for c in blame.standing):
        return "Compute this line and its operands in float64."
    return ""


def _rewrite(cause: Cause, operation: Operation, operations: list[Operation]) -> str:
    """A formula that does not have the fault."""
    symptom, idiom = cause.symptom, operation.idiom
    own = {step for step in operations if step.line == cause.line}
    if symptom == "guard":  # to remove it may do more harm than it does, and only its author knows what it is for
        if "distributions/utils" in operation.inside:
            return f"torch.distributions clamps `probs`, and not `logits`. {_FLOOR}"
        return _FLOOR
    if symptom == "given" or (cause.line.backward and symptom in ("NaN", "infinity")):
        return "Replace the values at fault before this line, with torch.where. A mask after it spoils the gradient."
    if symptom == "NaN":
        if idiom == "sub" and _is_shifted(operation):
            return "Where the maximum is infinite, shift by 0 instead."
        if idiom == "mul" and any(step.idiom == "log" and step.spoiled for step in operation.operands):
            return "Use torch.xlogy, which takes 0 × log 0 for 0."
    elif symptom == "cancellation":
        return _without_cancellation(operation)
    elif symptom == "rounding":
        logged = {operand for step in operations if step.idiom == "log" for operand in step.operands}
        if any(step.idiom in ("1 + x", "1 - x") for step in own & logged):
            return "Use torch.log1p, which gives log(1 + x)."
    elif symptom != "narrow":
        return _within_range(operation, operations, {step.idiom for step in own})
    return ""


def _without_cancellation(operation: Operation) -> str:
    operands, behind = operation.operands, _behind(operation)
    if len(operands) == 2 and "square" in behind and behind <= {"square", "mm", "bmm"}:
        return "Centre the values before you square them, as torch.var does, or write a² - b² as (a - b)(a + b)."
    if operation.idiom not in _WITH_1 or not operands:  # a difference of two erf may be a narrow bin, and no tail
        return ""
    return _NORMAL_TAIL if behind == {"erf"} else _COMPLEMENTS.get(operands[0].idiom, "")


def _within_range(operation: Operation, operations: list[Operation], on_its_line: set[str]) -> str:
    """For values that have left the range. It depends on what is done with them next."""
    reached, later = {operation}, []
    for step in operations[operation.index :]:
        if not step.line.backward and not reached.isdisjoint(step.operands):
            reached.add(step)
            later.append(step)
    idioms, is_exp = [step.idiom for step in later], operation.idiom == "exp"
    if "log" not in idioms:
        is_normalised = idioms[:2] == ["sum", "div"] and later[1].operands == [operation, later[0]]
        return "Use torch.softmax." if is_exp and is_normalised and not _is_shifted(operation) else ""
    before_log = idioms[: idioms.index("log")]
    if _DIFFERENCES & set(before_log):  # which logarithms cannot take
        return ""
    if is_exp and before_log == ["1 + x"]:
        return "Use softplus, which gives log(1 + exp(x))."
    if is_exp and _SUMS & set(before_log) and "logsumexp" not in on_its_line:
        return "Keep logarithms, and give each output of a sum its own shift, as torch.logsumexp does."
    return _LOGARITHMS.get(operation.idiom, "")


def _is_shifted(operation: Operation) -> bool:
    return bool(_behind(operation) & {"max", "amax"})


def _behind(operation: Operation) -> set[str]:
    """The nearest steps before it that are not linear."""
    found, steps = set(), set(operation.operands)
    for _ in range(6):
        found |= {step.idiom for step in steps} - _LINEAR
        steps = {operand for step in steps if step.idiom in _LINEAR for operand in step.operands}
    return found
