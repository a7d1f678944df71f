from itertools import combinations

import pytest

from tests.support.inputs import builtin_checks, encoded, json_lines, noise, refusal, select, write_files
from vlmfarm_core.spec import MAX_SAMPLES
from vlmfarm_engine.samples.builtin import BuiltinPicture, builtin_samples
from vlmfarm_engine.samples.builtin.model_card import card_prompts
from vlmfarm_engine.samples.builtin.photos import PHOTOS


def sample_set(folder, seeds):
    """Row n asks `Qn` about a file of its own, whose pixels follow seeds[n]."""
    rows = [{"file_name": f"{n}.png", "question": f"Q{n}"} for n in range(len(seeds))]
    pictures = {f"{n}.png": encoded(noise(seed), compress_level=n % 9) for n, seed in enumerate(seeds)}
    return write_files(folder, pictures | {"metadata.jsonl": json_lines(rows)})


def own(samples):
    return [int(sample.question[1:]) for sample in samples if sample.question[1:].isdigit()]


def test_rows_are_taken_in_order_and_the_rest_are_not_decoded(tmp_path):
    folder = write_files(sample_set(tmp_path / "set", range(60)), {"59.png": "damaged"})
    selection = select(tmp_path, folder, 4, quality={"max_kl": 0.1})
    assert own(selection.calibration) == list(range(4))
    assert own(selection.verification) == list(range(4, 36))
    assert own(selection.tuning) == list(range(36, 52))
    assert selection.verification_name == str(folder)


def test_checks_never_see_a_picture_of_calibration_nor_mix_in_built_in_samples(tmp_path):
    selection = select(tmp_path, sample_set(tmp_path / "set", [1, 2, 1, 3, 2, 3]), 2, quality={"max_kl": 0.1})
    assert [sample.question for sample in selection.verification] == ["Q3", "Q5"]
    assert selection.tuning == []


@pytest.mark.parametrize(
    ("seeds", "checked"),
    [
        (range(32), range(24, 32)),
        (range(35), range(27, 35)),
        (range(10), [8, 9]),
        ([1, 2], [1]),
        ([1, 2, 3, 1, 2, 3], [2, 5]),
        ([1, 2, 2, 2], [1, 2, 3]),
    ],
)
def test_a_small_set_holds_its_last_pictures_back_for_the_checks(tmp_path, seeds, checked):
    selection = select(tmp_path, sample_set(tmp_path / "set", seeds))
    assert own(selection.verification) == list(checked)
    assert own(selection.calibration) == [row for row in range(len(seeds)) if row not in checked]
    assert (selection.verification_name, selection.notices) == (str(tmp_path / "set"), [])


def test_a_set_of_one_picture_is_scored_on_built_in_samples_and_says_so(tmp_path):
    selection = select(tmp_path, sample_set(tmp_path / "set", [1, 1, 1]))
    assert own(selection.calibration) == [0, 1, 2]
    assert (selection.verification_name, selection.verification) == ("builtin", builtin_checks(32))
    assert "scored on built-in samples" in selection.notices[0]


def test_a_separate_set_is_used_alone_less_what_calibration_saw(tmp_path):
    first, second = sample_set(tmp_path / "a", [1, 2, 3, 4]), sample_set(tmp_path / "b", [2, 9, 3])
    selection = select(tmp_path, first, 2, checks=second)
    assert [sample.question for sample in selection.verification] == ["Q1", "Q2"]
    assert selection.verification_name == str(second)
    assert "Checks need unseen" in refusal(select, tmp_path, first, checks=first).message
    assert select(tmp_path, first, 2, checks="builtin").verification == builtin_checks(32)


@pytest.mark.parametrize("quality", [{"max_accuracy_drop": 0}, {"metric": "word_error"}])
def test_accuracy_without_labels_is_refused(tmp_path, quality):
    for dataset in ("builtin", sample_set(tmp_path / "set", range(8))):
        assert "Accuracy needs labels" in refusal(select, tmp_path, dataset, quality=quality).message


def test_a_picture_stays_as_it_was_selected(tmp_path):
    folder = sample_set(tmp_path / "set", [1])
    before = select(tmp_path, folder)
    assert select(tmp_path, sample_set(folder, [2])).digest != before.digest
    assert before.calibration[0].pictures[0].open().tobytes() == noise(1).tobytes()


def test_contextual_is_builtin_with_a_notice(tmp_path):
    contextual, builtin = select(tmp_path, "contextual"), select(tmp_path, "builtin")
    assert (contextual.name, contextual.digest, builtin.notices) == ("builtin", builtin.digest, [])
    assert "contextual" in contextual.notices[0]


def test_builtin_gives_any_count_of_different_samples_without_drawing(tmp_path, monkeypatch):
    monkeypatch.delattr(BuiltinPicture, "open")
    most = select(tmp_path, "builtin", MAX_SAMPLES, quality={"max_kl": 0.1})
    assert len({*most.calibration, *most.verification, *most.tuning}) == MAX_SAMPLES + 32 + 16
    assert most.calibration[:8] == select(tmp_path, "builtin", 8).calibration
    assert all(set(one).isdisjoint(other) for one, other in combinations(PHOTOS.values(), 2))


def test_builtin_pictures_are_of_every_kind_all_different_and_always_the_same(tmp_path):
    selection = select(tmp_path, "builtin", quality={"max_kl": 0.1})
    pictures = [p for s in (*selection.calibration, *selection.verification, *selection.tuning) for p in s.pictures]
    assert {picture.kind for picture in pictures[:6]} == {"photo", "document", "chart", "screen", "foreign page"}
    drawn = [picture.open() for picture in pictures]
    assert {image.mode for image in drawn} == {"RGB"}
    assert len({image.tobytes() for image in drawn}) == len(pictures)
    assert [picture.open() for picture in pictures[:24]] == drawn[:24]


def test_built_in_pages_are_whole_and_asked_for_in_the_models_own_words(tmp_path):
    card = """Use it so:
        {"type": "image"}, {"type": "text", "text": "Convert this page to boxes."}
        PROMPT_TEXT = 'Convert this page to boxes.'
        prompt = "USER: <image> Describe it. ASSISTANT:"
        question = "What's the total?"
    """
    prompts = card_prompts(write_files(tmp_path, {"README.md": card.encode() + b"\xff"}))
    samples = builtin_samples("calibration", prompts)
    pages = [s for s, _ in zip(samples, range(10), strict=False) if s.pictures and s.pictures[0].kind == "document"]

    assert prompts == ["Convert this page to boxes.", "What's the total?"]
    assert [page.question in prompts for page in pages] == [True, False, True]
    assert all(min(page.pictures[0].open().size) > 1000 for page in pages)
    assert card_prompts(tmp_path / "no card") == []


@pytest.mark.parametrize(("rows", "checked", "tuned"), [(13, 6, 3), (36, 22, 10), (60, 32, 16)])
def test_the_search_for_the_smallest_gets_samples_that_the_checks_do_not_use(tmp_path, rows, checked, tuned):
    selection = select(tmp_path, sample_set(tmp_path / "set", range(rows)), 4, quality={"smallest": True})
    assert (len(selection.verification), len(selection.tuning)) == (checked, tuned)
    assert len({*own(selection.calibration + selection.verification + selection.tuning)}) == 4 + checked + tuned
