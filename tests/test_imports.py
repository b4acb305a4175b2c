"""The import graph. The layer contracts are in `pyproject.toml`."""

from graphlib import TopologicalSorter

import grimp


def test_module_imports_have_no_cycle():
    graph = grimp.build_graph("tomolens", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # This import is inside a function, so it shows that the graph includes deferred imports.
    assert "tomolens.gui.launch" in imports["tomolens.cli.window"]
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the modules of the cycle
