"""Advice for a culprit. It is read off the operations around it, and there is none where no rule is known to apply."""

from pcnum.referee.tracing.blame import Blame
from pcnum.referee.tracing.shadows import Cause, Operation

_NORMAL_TAIL = "Take the small tail directly: torch.special.log_ndtr gives the logarithm of the normal distribution."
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
_LINEAR = {"with 1", "add", "sub", "rsub", "mul", "div", "neg", "sum", "mean"}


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
    symptom, idiom, operands = cause.symptom, operation.idiom, [step.idiom for step in operation.operands]
    own, behind = {step for step in operations if step.line == cause.line}, _behind(operation)
    is_shifted = behind & {"max", "amax"}
    if symptom == "guard":  # to remove it may do more harm than it does, and only its author knows what it is for
        fact = "torch.distributions clamps `probs`, and not `logits`. " * ("distributions/utils" in operation.inside)
        return f"{fact}A floor on a parameter may belong to the model. One on a computed probability adds mass."
    if symptom == "given" or (cause.line.backward and symptom in ("NaN", "infinity")):
        return "Replace the values at fault before this line, with torch.where. A mask after it spoils the gradient."
    if symptom == "NaN":
        if idiom == "sub" and is_shifted:
            return "Where the maximum is infinite, shift by 0 instead."
        return "Use torch.xlogy, which takes 0 × log 0 for 0." if idiom == "mul" and "log" in operands else ""
    if symptom == "cancellation":
        if len(operands) == 2 and "square" in behind and behind <= {"square", "mm", "bmm"}:
            return "Subtract before you square: centre the values first, as torch.var does."
        complement = _COMPLEMENTS.get(operands[0], "") if idiom == "with 1" and operands else ""
        return _NORMAL_TAIL if behind == {"erf"} else complement
    if symptom in ("rounding", "narrow"):
        logged = {operand for step in operations if step.idiom == "log" for operand in step.operands}
        return "Use torch.log1p, which gives log(1 + x)." * any(step.idiom == "with 1" for step in own & logged)
    after = {operation: idiom}  # it has left the range, and these steps depend on it
    for step in operations[operation.index :]:
        if not step.line.backward and not after.keys().isdisjoint(step.operands):
            after[step] = step.idiom
    idioms = list(after.values())[1:]
    if "log" not in idioms:
        return "Use torch.softmax." if idiom == "exp" and idioms[:2] == ["sum", "div"] and not is_shifted else ""
    before_log = idioms[: idioms.index("log")]
    if idiom == "exp" and before_log == ["with 1"]:
        return "Use softplus, which gives log(1 + exp(x))."
    if idiom == "exp" and _SUMS & set(before_log) and all(step.idiom != "logsumexp" for step in own):
        return "Keep logarithms, and give each output of a sum its own shift, as torch.logsumexp does."
    return _LOGARITHMS.get(idiom, "")


def _behind(operation: Operation) -> set[str]:
    """The nearest steps before it that are not linear."""
    found, steps = set(), set(operation.operands)
    for _ in range(6):
        found |= {step.idiom for step in steps} - _LINEAR
        steps = {operand for step in steps if step.idiom in _LINEAR for operand in step.operands}
    return found
