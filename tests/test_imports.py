"""The layers are import-linter's business. These are the rules within them."""

import ast
import functools
import graphlib

from tests.support.docs import ROOT

HEAVY = {"torch", "transformers", "peft", "deepspeed", "huggingface_hub", "gguf", "bitsandbytes", "numpy"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.glob("adapterctl/**/*.py")
}


def find_imports(node, in_function=False):
    """Each module that is imported when the code runs, and whether a function imports it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, in_function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in MODULES else node.module, in_function
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from find_imports(child, in_function or isinstance(node, ast.FunctionDef))


IMPORTS = {name: set(find_imports(tree)) for name, tree in MODULES.items()}


@functools.cache
def loads_heavy_library(module):
    at_top = (name for name, in_function in IMPORTS.get(module, ()) if not in_function)
    return module.partition(".")[0] in HEAVY or any(map(loads_heavy_library, at_top))


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: {name for name, _ in imports if name in MODULES} for module, imports in IMPORTS.items()}
    for module, tree in MODULES.items():
        for_types = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        graph[module] |= (for_types & MODULES.keys()) - {module} if module != "adapterctl" else set()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_a_function_imports_one_of_our_modules_only_to_put_off_a_heavy_library():
    late = {(module, name) for module, imports in IMPORTS.items() for name, inside in imports if inside}
    assert sorted(pair for pair in late if pair[1] in MODULES and not loads_heavy_library(pair[1])) == []
