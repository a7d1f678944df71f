"""Each cached result has its own version. Edits are made to a copy of the engine."""

import shutil
from importlib import metadata
from pathlib import Path

import pytest

import vlmfarm_engine
from tests.support.checkpoints import checkpoint
from tests.support.inputs import write_files
from tests.support.jobs import run_job
from vlmfarm_engine.system import versions
from vlmfarm_engine.system.versions import code_digest, code_version, engine_version

LLAVA = "models.families.llava.family"
RESULTS = {
    "configs": ["stages.fetch.model"],
    "export": ["stages.export.float_export", LLAVA],
    "int8 graphs": ["stages.export.other_graphs"],
    "answers": ["models.float_model.model", LLAVA],
    "layers": ["stages.compress.layers", LLAVA],
}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """`versions` reads this copy, and remembers nothing from one `forget` to the next."""
    copy = shutil.copytree(Path(vlmfarm_engine.__file__).parent, tmp_path / "vlmfarm_engine")
    monkeypatch.setattr(versions, "_ENGINE", copy)
    forget()
    yield copy
    forget()


def forget():
    for remembered in (engine_version, code_version, versions._read_module):
        remembered.cache_clear()


def all_versions():
    forget()
    own = {result: code_version(*(f"vlmfarm_engine.{name}" for name in names)) for result, names in RESULTS.items()}
    return own | {"bundle": engine_version()}


def changed(before):
    return {result for result, version in all_versions().items() if version != before[result]}


def append(file, text):
    file.write_text(file.read_text() + text)


@pytest.mark.parametrize(
    ("file", "text", "discarded"),
    [
        ("stages/publish/templates/report.css", "p {}", set()),
        ("stages/verify/gate.py", "x = 1", set()),
        ("pipeline/cost_model.py", "x = 1", set()),
        ("models/families/qwen_vl/family.py", "x = 1", set()),
        ("stages/compress/solver/kernels.py", '# A comment\n"""and a docstring."""', set()),
        ("stages/compress/solver/kernels.py", "x = 1", {"layers"}),
        ("stages/calibrate/sequences.py", "x = 1", {"layers"}),
        ("models/float_model/answering.py", "x = 1", {"answers", "layers"}),
        ("stages/export/float_export.py", "x = 1", {"export"}),
        ("models/chat_template.py", "x = 1", {"export", "answers", "layers"}),
        ("stages/fetch/integrity.py", "x = 1", {"configs"}),
        ("models/families/llava/family.py", "x = 1", {"export", "answers", "layers"}),
    ],
)
def test_an_edit_discards_only_what_that_code_makes(engine, file, text, discarded):
    before = all_versions()
    append(engine / file, text)
    assert changed(before) == {"bundle", *discarded}


@pytest.mark.parametrize(
    ("library", "discarded"),
    [
        ("nncf", {"int8 graphs"}),
        ("numba", {"layers"}),
        ("openvino-genai", set()),
        ("tokenizers", {"export", "answers", "layers"}),
    ],
)
def test_an_upgrade_discards_only_what_that_library_makes(engine, monkeypatch, library, discarded):
    before, version = all_versions(), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0" if name == library else version(name))
    assert changed(before) == {"bundle", *discarded}


def test_a_job_keeps_its_layers_through_an_edit_of_the_report_but_not_of_the_solver(engine, tmp_path):
    def messages():
        forget()
        events = []
        run_job(tmp_path, checkpoint("smolvlm"), listener=events.append, method="fast", num_samples=2)
        return [event.message for event in events if event.kind == "progress"]

    assert "Solved layer 2 of 2" in messages()
    append(engine / "stages/publish/templates/report.css", "p {}")
    assert "Restored layer 2 of 2" in messages()
    append(engine / "stages/compress/solver/rounding.py", "x = 1")
    assert "Solved layer 2 of 2" in messages()


def test_compiled_files_are_no_part_of_a_digest(tmp_path):
    first = code_digest(write_files(tmp_path, {"a/solver.py": "x = 1"}))
    assert code_digest(write_files(tmp_path, {"a/__pycache__/solver.pyc": "x"})) == first
    assert code_digest(write_files(tmp_path, {"a/solver.py": "x = 2"})) != first
