"""Fails if the package's modules import one another in a cycle, even under TYPE_CHECKING."""

import graphlib

import grimp

graph = grimp.build_graph("jaxinfo", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
graphlib.TopologicalSorter(imports).prepare()
print(f"No import cycle among {len(imports)} modules.")
