"""Language-model workloads. Each module here holds one family's."""

import pkgutil
from importlib import import_module

from samebits.tools.bench.workload import Builder

WORKLOADS: dict[str, Builder] = {
    name: builder
    for module in pkgutil.iter_modules(__path__)
    for name, builder in import_module(f"{__name__}.{module.name}").WORKLOADS.items()
}
