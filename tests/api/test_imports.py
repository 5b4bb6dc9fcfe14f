from graphlib import TopologicalSorter

import pytest

# A machine that runs only the GPU tests may lack the linters.
grimp = pytest.importorskip("grimp")


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too. A CycleError names the modules."""
    graph = grimp.build_graph("samebits", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("samebits.tools.record.session") < order.index("samebits.tools.record.start")
