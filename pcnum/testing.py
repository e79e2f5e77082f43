"""The audit, for a user's own test suite."""

from collections.abc import Callable
from typing import Any

from pcnum.auditing.audit import audit
from pcnum.auditing.report import Report
from pcnum.model.circuit import Circuit


def assert_faithful(candidate: Callable[..., Any], circuit: Circuit, x: Any, **options: Any) -> Report:
    """`audit`, which raises an AssertionError with its report unless the candidate passes."""
    __tracebackhide__ = True
    report = audit(candidate, circuit, x, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
