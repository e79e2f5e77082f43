"""Module paths of earlier releases, which import the modules that took their place."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "auditing": "referee.audit",
    "bench.heats": "bench.turns",
    "bench.rival": "bench.cirkit_model",
    "bench.waits": "bench.first_calls",
    "datasets.idx": "io.idx",
    "dropout": "uncertainty",
    "evidence": "circuit.evidence",
    "experiments.page": "publishing.claims_page",
    "files": "io.files",
    "gallery": "publishing.gallery",
    "hardware": "circuit.hardware",
    "inference": "api.functions",
    "limits": "circuit.limits",
    "model": "circuit",
    "model.cirkit": "io.cirkit",
    "model.columns": "io.tables.columns",
    "notebook": "publishing.notebook",
    "probing": "referee",
    "results": "io.results",
    "sampling": "arithmetic.sampling",
    "shipping": "publishing.shipping",
    "site": "publishing",
    "tables": "io.tables",
    "testing": "api.testing",
    "timing": "referee.timing",
}
"""Paths below `pcnum`. A package's modules moved with it, unless they have a line of their own."""


def new_path(path: str) -> str | None:
    """Where the module `path` is today, or None if it has not moved."""
    for old in sorted(MOVED, key=len, reverse=True):
        if path == f"pcnum.{old}" or path.startswith(f"pcnum.{old}."):
            return path.replace(f"pcnum.{old}", f"pcnum.{MOVED[old]}", 1)
    return None


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        moved = new_path(name)
        return ModuleSpec(name, self, origin=moved) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(str(new_path(module.__name__)))


sys.meta_path.insert(0, _Forwarder())
