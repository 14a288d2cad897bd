"""import-linter finds cycles among siblings; this also finds those through an `__init__`."""

from graphlib import TopologicalSorter

import grimp


def test_module_graph_is_acyclic():
    graph = grimp.build_graph("jaxsmooth", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # or raises CycleError
