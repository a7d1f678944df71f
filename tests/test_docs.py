"""The manual's examples, run as they stand, with a small model in the place of the published one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.checkpoints import checkpoint
from tests.support.farm import Farm
from vlmfarm_core.spec import JobSpec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLISHED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def example(page, words):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    (block,) = [block for block in blocks if words in block[1]]
    return block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], target


def test_the_example_job_is_valid():
    assert JobSpec.model_validate(json.loads(example("options.md", '"quality"')[1])).quality.max_kl == 0.1


def test_the_examples_run(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, colour in {"cat": "orange", "sea": "navy", "lawn": "green"}.items():
        Image.new("RGB", (96, 64), colour).save(tmp_path / "photos" / f"{name}.png")
    for name in ("cat.png", "photo.jpg"):
        Image.new("RGB", (64, 64), "grey").save(tmp_path / name)

    with Farm(tmp_path / "farm", real_engine=True) as farm:
        model = str(shutil.copytree(checkpoint("smolvlm"), farm.sources / "model"))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

        def run(page, words):
            language, code = example(page, words)
            for name, value in {PUBLISHED_MODEL: model, "http://127.0.0.1:8000": farm.url, "BUNDLE": "bundle"}.items():
                code = code.replace(name, value)
            command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", f"import vlmfarm\n{code}"]
            environment = farm.environment | {"MODEL": model, "PATH": path}
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        assert "succeeded" in run("first-job.md", "vlmfarm pull")
        assert (tmp_path / "bundle" / "report.html").exists()
        assert run("first-job.md", "farm.wait").startswith("succeeded")
        run("bundle.md", "read_paged_model")
        for page in ("first-job.md", "api.md"):
            assert '"status":"queued"' in run(page, "Content-Type: application/json")
