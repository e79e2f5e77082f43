"""Module paths of earlier releases, which import the modules that took their place."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED: dict[str, str] = {
    "pcnum.bench.heats": "pcnum.bench.turns",
    "pcnum.bench.rival": "pcnum.bench.cirkit_model",
    "pcnum.bench.waits": "pcnum.bench.first_calls",
    "pcnum.dropout": "pcnum.uncertainty",
    "pcnum.dropout.log_moments": "pcnum.uncertainty.log_moments",
    "pcnum.experiments.page": "pcnum.publishing.claims_page",
    "pcnum.gallery": "pcnum.publishing.gallery",
    "pcnum.notebook": "pcnum.publishing.notebook",
    "pcnum.shipping": "pcnum.publishing.shipping",
    "pcnum.site": "pcnum.publishing",
    "pcnum.site.index": "pcnum.publishing.index",
    "pcnum.site.reproduce": "pcnum.publishing.reproduce",
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.insert(0, _Forwarder())
