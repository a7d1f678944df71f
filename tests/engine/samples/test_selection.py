from itertools import combinations

from tests.support.inputs import encoded, json_lines, noise, refusal, select, write_files
from vlmfarm_core.spec import MAX_SAMPLES
from vlmfarm_engine.samples import builtin_checks
from vlmfarm_engine.samples.builtin import BuiltinPicture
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
    selection = select(tmp_path, folder, 4)
    assert own(selection.calibration) == list(range(4))
    assert own(selection.verification) == list(range(4, 36))
    assert own(selection.tuning) == list(range(36, 52))
    assert not selection.verification_is_builtin


def test_checks_never_see_a_picture_of_calibration_and_are_topped_up(tmp_path):
    selection = select(tmp_path, sample_set(tmp_path / "set", [1, 2, 1, 3, 2, 3]), 2)
    assert own(selection.verification) == [3, 5]
    assert selection.verification[2:] == builtin_checks(30)
    assert (own(selection.tuning), len(selection.tuning)) == ([], 16)
    assert not selection.verification_is_builtin


def test_a_small_set_is_used_whole(tmp_path):
    selection = select(tmp_path, sample_set(tmp_path / "set", [1, 1, 2]))
    assert own(selection.calibration) == [0, 1, 2]
    assert selection.verification == builtin_checks(32)
    assert selection.verification_is_builtin


def test_a_separate_set_is_used_alone_less_what_calibration_saw(tmp_path):
    first, second = sample_set(tmp_path / "a", [1, 2, 3, 4]), sample_set(tmp_path / "b", [2, 9, 3])
    selection = select(tmp_path, first, 2, checks=second)
    assert [sample.question for sample in selection.verification] == ["Q1", "Q2"]
    assert own(selection.tuning) == [3]
    assert "Checks need unseen" in refusal(select, tmp_path, first, checks=first).message
    assert select(tmp_path, first, 2, checks="builtin").verification == builtin_checks(32)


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
    most = select(tmp_path, "builtin", MAX_SAMPLES)
    assert len({*most.calibration, *most.verification, *most.tuning}) == MAX_SAMPLES + 32 + 16
    assert most.calibration[:8] == select(tmp_path, "builtin", 8).calibration
    assert most.digest != most.verification_digest
    assert all(set(one).isdisjoint(other) for one, other in combinations(PHOTOS.values(), 2))


def test_builtin_pictures_are_of_every_kind_all_different_and_always_the_same(tmp_path):
    selection = select(tmp_path, "builtin")
    pictures = [p for s in (*selection.calibration, *selection.verification, *selection.tuning) for p in s.pictures]
    assert {picture.kind for picture in pictures[:8]} == {"photo", "document", "chart", "screen"}
    drawn = [picture.open() for picture in pictures]
    assert {image.mode for image in drawn} == {"RGB"}
    assert len({image.tobytes() for image in drawn}) == len(pictures)
    assert [picture.open() for picture in pictures[:24]] == drawn[:24]
