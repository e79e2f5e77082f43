"""The line of the user's code, and the module, that an operation comes from."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


def short_name(file: str) -> str:
    """Jupyter gives each cell a file with a meaningless name."""
    return "a cell" if Path(file).parent.name.startswith("ipykernel_") else Path(file).name


class Line(NamedTuple):
    """An operation of the `backward` pass has the line of the forward one that it differentiates."""

    file: str
    line: int
    function: str
    backward: bool = False

    def __str__(self) -> str:
        return f"{short_name(self.file)}:{self.line}" + (" (backward)" if self.backward else "")


class Sources:
    """Reads the stack, up to the frame that called the user's function."""

    def __init__(self, top: FrameType) -> None:
        self.top = top
        self.names: dict[int, str] = {}
        self.by_node: dict[int, tuple[Line, str]] = {}

    def here(self) -> tuple[Line, str]:
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() in self.by_node:
            line, module = self.by_node[node._sequence_nr()]
            return line._replace(backward=True), module
        found = self._from_stack()
        if torch.is_grad_enabled() or node is None:  # autograd has made this operation's node just now, if it has one
            self.by_node.setdefault(torch.autograd._get_sequence_nr() - 1, found)
        return found

    def _from_stack(self) -> tuple[Line, str]:
        frame: FrameType | None = sys._getframe(2)
        line, modules = None, []
        while frame is not None and frame is not self.top:
            code = frame.f_code
            if code.co_name in ("__torch_function__", "__torch_dispatch__"):  # a wrapper, which only passes a call on
                line = None
            elif line is None and not code.co_filename.startswith(_NOT_THE_USERS):
                line = Line(code.co_filename, frame.f_lineno, code.co_name)
            if code.co_argcount and code.co_varnames[0] == "self":
                owner = frame.f_locals.get("self")
                if isinstance(owner, torch.nn.Module):
                    modules.append(owner)
            frame = frame.f_back
        if line is None:  # the traced function is torch's own
            caller = self.top.f_back or self.top
            line = Line(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
        return line, self._name(modules[0], modules[-1]) if modules else ""

    def _name(self, module: torch.nn.Module, outermost: torch.nn.Module) -> str:
        if id(module) not in self.names:
            if hasattr(outermost, "_modules"):  # it is not, while a module is being made
                named = outermost.named_modules(prefix=type(outermost).__name__)
                self.names |= {id(part): name for name, part in named}
            self.names.setdefault(id(module), type(module).__name__)
        return self.names[id(module)]
