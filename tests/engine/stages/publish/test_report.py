import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.browser import chromium
from tests.support.inputs import builtin_checks
from vlmfarm_core.manifest import Manifest
from vlmfarm_engine.stages.publish.report import thumbnail, write_report

HOSTILE = "<script>alert(1)</script> | [x](y)\n# z"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def manifest(errors=(0.02, 0.0001, None), **changes):
    layers = [
        {"name": f"layers.{n}.mlp.up_proj", "precision": precision, "group_size": group, "method": "auto", "error": e}
        for n, (precision, group, e) in enumerate(
            zip(("int4_asym", "int8_asym", "int4_asym"), (64, None, 64), errors, strict=True)
        )
    ]
    figures = {"prompt_tokens": 99, "first_token_seconds": 0.25, "tokens_per_second": 31.5, "memory": 7e8}
    figures |= {"pictures": 1, "batch_tokens_per_second": 120.5}
    accuracy = {
        "metric": "word_error",
        "samples": 4,
        "float_model": 0.99,
        "bundle": 0.97,
        "drop": 0.02,
        "drop_error": 0.03,
    }
    served = {"verdict": "fair", "decided": False, "dataset": HOSTILE, "agreement": 0.75, "accuracy": accuracy}
    record = {
        "source": {"model": "org/model", "revision": "abc", "family": "llava", "weights_size": 9_000_000},
        "recipe": {},
        "calibration": None,
        "quality": {"kl": 0.0412, "kl_error": 0.006, "top1": 0.914, "samples": 4, "tokens": 180, **served},
        "layers": layers,
        "checks": [{"name": "files", "passed": True, "detail": "All there."}],
        "repairs": [{"cause": "It looped.", "layers": ["layers.1.mlp.up_proj"], "action": "Raised to int8."}],
        "runtimes": [{"runtime": "GenAI, SDPA", **figures}],
        "examples": [{"question": "What?", "pictures": 1, "float_answer": "A cat.", "answer": "A kitten."}],
        "timings": {"verify": 1},
        "versions": {},
        "cpu": "a CPU",
        "files": [],
    }
    return Manifest.model_validate(record | changes)


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "openvino_language_model.xml").touch()
    (tmp_path / "openvino_language_model.bin").write_bytes(bytes(2_000_000))
    return tmp_path


def test_the_report_has_every_figure_and_needs_no_other_file(bundle):
    write_report(bundle, manifest(), [[thumbnail(builtin_checks(1)[0].pictures[0])]])

    page = Page(bundle / "report.html")
    for words in ("2.0 MB", "9.0 MB", "0.0412 ± 0.006", "91.4%", "250 ms", "31.5", "700.0 MB", "A cat.", "A kitten."):
        assert words in page.text
    for words in ("Verdict: fair.", "another verdict", f"4 samples of {HOSTILE}", "75.0%", "with a picture", "120.5"):
        assert words in page.text
    assert "97.0% against the float model's 99.0%, a drop of 2.0 ± 3.0 points" in page.text
    assert "It looped." in page.text
    assert "All there." in page.text
    (link,) = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert link.startswith("data:image/jpeg")
    heights = [float(attributes["height"]) for tag, attributes in page.tags if tag == "rect"]
    assert heights[0] > heights[2] > 0
    assert "2 in int4\\_asym, groups of 64; 1 in int8\\_asym |\n" in (bundle / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("errors", [(None, None, None), (0.0, 0.0, 0.0), (1.0, float("inf"), None)])
def test_any_errors_can_be_plotted(bundle, errors):
    write_report(bundle, manifest(errors))
    assert "layers.2.mlp.up_proj: int4_asym, groups of 64" in Page(bundle / "report.html").text


def test_users_text_stays_text(bundle):
    source = {"model": HOSTILE, "revision": "abc", "family": "llava", "weights_size": 1}
    example = {"question": HOSTILE, "pictures": 0, "float_answer": HOSTILE, "answer": HOSTILE}

    write_report(bundle, manifest(source=source, examples=[example], notices=[HOSTILE]))

    page, card = Page(bundle / "report.html"), (bundle / "README.md").read_text(encoding="utf-8")
    assert "script" not in [tag for tag, _ in page.tags]
    assert HOSTILE in page.text
    assert card.splitlines()[0] == r"# \<script\>alert(1)\</script\> \| \[x\](y) \# z, int4 for OpenVINO"


def test_the_published_schema_is_the_manifests():
    published = Path(__file__).parents[4] / "docs/manifest.schema.json"
    assert json.loads(published.read_text(encoding="utf-8")) == Manifest.model_json_schema(), (
        "Write it again with the command in docs/bundle.md."
    )


def test_on_a_phone_the_report_shows_everything_at_a_readable_size(bundle):
    write_report(bundle, manifest())

    with chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((bundle / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.get_by_text("decoder layer").bounding_box()["height"] >= 12
        for words in ("120.5", "700.0 MB", "A kitten."):
            assert page.get_by_text(words).bounding_box()["height"] < 30
