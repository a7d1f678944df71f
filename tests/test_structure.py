"""Rules of the source's layout that import contracts cannot state."""

import ast
import graphlib
import re
import sys
import tomllib
from collections import Counter
from importlib import metadata
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
ENGINE = ROOT / "engine" / "vlmfarm_engine"
FAMILY_WORDS = {
    "gemma": "gemma|per_layer_",
    "general": "got.ocr|glimmer",
    "phi3_v": "phi3_v|phi-3-vision",
    "internvl": "internvl|ps_version",
    "mistral3": "mistral ?3|pixtral",
    "hunyuan_vl": "hunyuan|xdrope",
    "llava": "llava|grid_pinpoints",
    "minicpmv": "minicpm|query_num",
    "nanollava": "nanollava|mm_vision_tower",
    "qwen_vl": r"qwen[\d._]*[-_]?vl|deepstack",
    "smolvlm": r"smolvlm|idefics3|\bscale_factor",
}


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph(*(package.name for package in PACKAGES), include_external_packages=True, cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(imports):
    graph = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_every_imported_library_is_declared_with_a_lowest_version(imports):
    extras = PROJECT["project"]["optional-dependencies"]
    lists = [PROJECT["project"]["dependencies"], *(own for name, own in extras.items() if name != "dev")]
    required = [requirement for own in lists for line in own if (requirement := Requirement(line)).name != "vlmfarm"]
    declared, providers = {canonicalize_name(one.name) for one in required}, metadata.packages_distributions()
    libraries = {module.partition(".")[0] for module in imports.modules} - sys.stdlib_module_names
    libraries -= {package.name for package in PACKAGES}

    assert {name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))} == set()
    assert [one.name for one in required if not {">=", "=="} & {limit.operator for limit in one.specifier}] == []


def test_a_family_is_named_only_in_its_own_folder():
    families = ENGINE / "models" / "families"
    assert set(FAMILY_WORDS) == {path.parent.name for path in families.glob("*/__init__.py")} - {"base"}
    # compat/ names the classes of transformers that it reaches into.
    shared = [file for file in ENGINE.rglob("*.py") if file.parent.name not in {*FAMILY_WORDS, "compat"}]
    shared.remove(families / "lacking.py")  # It names the types that have no family.
    words = re.compile("|".join(FAMILY_WORDS.values()), re.IGNORECASE)
    assert {file.name: found[0] for file in shared if (found := words.search(file.read_text()))} == {}


def test_a_class_name_has_one_meaning():
    trees = [ast.parse(file.read_bytes()) for package in PACKAGES for file in package.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_only_compat_imports_a_private_name():
    private = re.compile(r"^\s*(from|import) (?!__future__).*[ .]_[a-zA-Z]", re.MULTILINE)
    files = [file for package in PACKAGES for file in package.rglob("*.py") if private.search(file.read_text())]
    assert {file.parent for file in files} == {ENGINE / "compat"}
