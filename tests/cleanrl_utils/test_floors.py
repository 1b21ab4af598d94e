"""The folders are floors: an import goes only down, and never round in a cycle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLOORS = [  # from the top. Those on one floor do not know each other.
    ["cleanrl_utils"],
    ["cleanrl_utils.tuning"],
    ["cleanrl_utils.launch", "cleanrl_utils.analysis", "cleanrl_utils.policy"],
    ["cleanrl_utils.cli"],
    ["cleanrl_utils.harness"],
    ["cleanrl_utils.harness.training"],
    ["cleanrl_utils.harness.simulators", "cleanrl_utils.harness.storage"],
    ["cleanrl_utils.harness.system"],
]
DEPTH = {room: depth for depth, floor in enumerate(FLOORS) for room in floor}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("cleanrl*/**/*.py")
}


def folder_of(module):
    return ".".join(FILES[module].parent.relative_to(ROOT).parts)


def imports_of(module):
    """Our own modules that it names, also inside a function or for types alone."""
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), folder_of(module))
            for alias in node.names:
                yield from [name for name in (f"{source}.{alias.name}", source) if name in FILES][:1]


IMPORTS = {module: set(imports_of(module)) for module in FILES}
UTILITIES = [module for module in FILES if module.startswith("cleanrl_utils")]


def room_of(module):
    """The innermost that holds it. A script has none."""
    return max((room for room in DEPTH if f"{module}.".startswith(f"{room}.")), key=len, default=None)


def goes_down(module, imported):
    return room_of(module) == room_of(imported) or DEPTH[room_of(module)] < DEPTH.get(room_of(imported), -1)


def test_every_folder_is_on_a_floor():
    assert set(map(folder_of, UTILITIES)) <= set(DEPTH)


def test_no_import_goes_up_or_sideways():
    assert [(module, name) for module in UTILITIES for name in IMPORTS[module] if not goes_down(module, name)] == []


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_no_folders_import_each_other():
    """cli.py has a floor of its own, under the tools."""
    place = {module: module if module in DEPTH else folder_of(module) for module in FILES}
    folders = TopologicalSorter()
    for module, names in IMPORTS.items():
        folders.add(place[module], *{place[name] for name in names} - {place[module]})
    assert set(folders.static_order()) == set(place.values())


def test_the_top_level_of_the_harness_is_what_the_scripts_import():
    imported = {name for module in FILES if folder_of(module) == "cleanrl" for name in IMPORTS[module]}
    top_level = {module for module in FILES if folder_of(module) == "cleanrl_utils.harness" != module}
    assert top_level == imported | {"cleanrl_utils.harness.metrics"}
