"""The hooks of `precision(...).pin(module)`. Users' pickled models name this module, so the class must stay here."""

from collections.abc import Mapping
from typing import Any

from samebits.mode.precision import modules
from samebits.runtime.flags import uncompiled


class ModuleHooks:
    """Holds only the choice, so that a pinned module can be copied and pickled."""

    def __init__(self, choice: Mapping[str, str]) -> None:
        self.choice = choice

    @uncompiled
    def before(self, *_: Any) -> None:
        modules.begin_call(self, self.choice)

    @uncompiled
    def after(self, _module: object, args: Any, output: Any) -> None:
        modules.end_call(self, self.choice, args, output)
