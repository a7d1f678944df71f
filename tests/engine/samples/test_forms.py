"""The same samples, however they were saved, and the faults that a set can have."""

import base64
import csv
import io
import json
import os
import re
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import inputs
from tests.support.hub import local_hub
from tests.support.inputs import as_bytes, encoded, json_lines, noise, refusal, tarred, write_files, zipped
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.samples import tables
from vlmfarm_engine.system.pinned_files import PinnedFiles
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.sources.archive import upload_id

NAMES = ["café one.png", "sub/b.png", "c.png"]
QUESTIONS = ['What is "this", exactly; and où?', "First line\nsecond line", "007"]
PICTURES = {name: encoded(noise(seed)) for seed, name in enumerate(NAMES)}
PAIRS = list(zip(NAMES, QUESTIONS, strict=True))
ROWS = [{"file_name": name, "question": question} for name, question in PAIRS]
CLEAN = PICTURES | {"metadata.jsonl": json_lines(ROWS)}


def select(*arguments, **options):
    """With no row held back for the checks."""
    return inputs.select(*arguments, checks="builtin", **options)


def as_csv(rows, header=("file_name", "question"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def embedded(pairs):
    return as_parquet([{"image": {"bytes": PICTURES[n], "path": "x"}, "question": q, "answers": [1]} for n, q in pairs])


def llava(text, image=None, *later):
    turns = [{"from": "human", "value": text}, {"from": "gpt", "value": "An answer."}]
    return {"id": 1, "image": image, "conversations": turns + [{"from": "human", "value": turn} for turn in later]}


def chat(*parts, **columns):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}], **columns}


def data_url(name):
    return {"url": "data:image/png;base64," + base64.b64encode(PICTURES[name]).decode()}


def within(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


TABLES = {
    "csv": {"metadata.csv": as_csv(PAIRS)},
    "excel": {"metadata.csv": "\ufeff" + as_csv([*PAIRS, ("", "")], delimiter=";").replace("line\ns", "line\r\ns")},
    "tabs": {"metadata.csv": as_csv(PAIRS, delimiter="\t")},
    "title and empty columns": {"metadata.csv": "sep=,\nMine\n\n" + as_csv(PAIRS, ("image", "text", "", ""))},
    "header case": {"Metadata.CSV": as_csv(PAIRS, ("File Name", " PROMPT "))},
    "windows jsonl": {"metadata.jsonl": "\ufeff" + json_lines(ROWS).replace("\n", "\r\n\r\n")},
    "backslashes": {"metadata.csv": as_csv([(".\\" + n.upper().replace("/", "\\"), q) for n, q in PAIRS])},
    "no-break space": {"metadata.csv": as_csv([(n.replace(" ", "\xa0"), q) for n, q in PAIRS])},
    "decomposed accents": {"metadata.jsonl": unicodedata.normalize("NFD", json_lines(ROWS))},
    "an array in jsonl": {"metadata.jsonl": json.dumps(ROWS, indent=2)},
    "lines in json": {"rows.json": json_lines(ROWS)},
    "a huge cell": {"metadata.csv": as_csv([(*pair, "x" * 200_000) for pair in PAIRS], ("image", "text", "notes"))},
    "parquet of names": {"metadata.parquet": as_parquet(ROWS)},
    "llava": {"any name.json": [llava(f"<image>\n{q}", n) for n, q in PAIRS], "info.json": {"a": 1}},
    "llava without markers": {"x.jsonl": json_lines(llava(q, [n]) for n, q in PAIRS)},
    "messages": {"chat.jsonl": json_lines(chat({"type": "image", "image": n}, q) for n, q in PAIRS)},
    "messages with a column": {"chat.jsonl": json_lines(chat({"type": "image"}, q, images=[n]) for n, q in PAIRS)},
    "plain messages": {"chat.json": [{"image": n, "messages": [{"role": "user", "content": q}]} for n, q in PAIRS]},
}
FORMS = {name: PICTURES | table for name, table in TABLES.items()} | {
    "parquet": {"data/train-0.parquet": embedded(PAIRS[:2]), "data/train-1.parquet": embedded(PAIRS[2:])},
    "data urls": {"c.jsonl": json_lines(chat({"type": "image_url", "image_url": data_url(n)}, q) for n, q in PAIRS)},
    "llava beside images": within("images", PICTURES) | TABLES["llava"],
    "wrapped": within("my set", CLEAN | {"Thumbs.db": "x"}) | {"__MACOSX/my set/._metadata.jsonl": "x"},
    "splits": within("train", CLEAN) | {"test/metadata.jsonl": json_lines([{"question": "Not this"}])},
}


def content(samples):
    return [[part if isinstance(part, str) else part.open().tobytes() for part in s.content] for s in samples]


def read(tmp_path, files):
    return content(select(tmp_path, write_files(tmp_path / "set", files)).calibration)


A, B, C = (noise(seed).tobytes() for seed in range(3))
EXPECTED = [[picture, question] for picture, question in zip((A, B, C), QUESTIONS, strict=True)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(tmp_path, form):
    selection = select(tmp_path, write_files(tmp_path / "set", FORMS[form]))
    assert content(selection.calibration) == EXPECTED
    assert selection.digest == select(tmp_path, write_files(tmp_path / "clean", CLEAN)).digest
    assert selection.notices == []


def test_uploads_archives_single_tables_and_s3_give_the_same_samples(tmp_path, s3_url):
    write_files(tmp_path, {"a.zip": zipped(FORMS["wrapped"]), "a.tgz": tarred(CLEAN)})
    write_files(tmp_path / "two", CLEAN | {"metadata.csv": "question\nNot this\n"})
    store, upload = open_store(s3_url), upload_id(tmp_path / "a.zip")
    store.put_file(f"datasets/{upload}", tmp_path / "a.zip")
    for name, file in CLEAN.items():
        store.put_bytes(f"set/{name}", as_bytes(file))
    places = {"uploads_url": store.uri("datasets"), "source_roots": [str(tmp_path), s3_url]}
    for dataset in (upload, tmp_path / "a.tgz", tmp_path / "two/metadata.jsonl", f"{s3_url}/set"):
        assert content(select(tmp_path, dataset, **places).calibration) == EXPECTED
    assert "No sample set was uploaded" in refusal(select, tmp_path, "ds_" + "0" * 32, **places).message


def test_textvqa_downloads_only_the_validation_shards_that_it_needs(tmp_path, monkeypatch):
    rows = [{"image_id": str(n), "question": f"Q{n}", "image": {"bytes": encoded(noise(n))}} for n in range(60)]
    shards = ["test-00000-of-00004", "train-00000-of-00020", "validation-00000-of-00003", "validation-00001-of-00003"]
    with local_hub(monkeypatch, tmp_path / "user-cache") as hub:
        hub.publish("lmms-lab/textvqa", {f"data/{shard}.parquet": as_parquet(rows) for shard in shards})
        selection = inputs.select(tmp_path, "textvqa", 2, source_roots=[])
    assert content(selection.calibration) == [[A, "Q0"], [B, "Q1"]]
    assert selection.verification[0].question == "Q2"
    assert hub.downloads == ["data/validation-00000-of-00003.parquet"]


def test_a_bare_folder_gets_questions_that_invite_answers(tmp_path):
    samples = read(tmp_path, PICTURES | {"notes.txt": "x", "._c.png": "x"})
    assert [picture for picture, _ in samples] == [C, A, B]
    assert len({question for _, question in samples}) == 3


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"metadata.csv": "image,question\n,Why?\n"}, "pictures were not used"),
        ({"metadata.csv": "image,question\nc.png,\n"}, "given a built-in question"),
        ({"info.json": {"year": 2020}}, "JSON files were ignored"),
    ],
)
def test_what_is_left_out_or_filled_in_is_told(tmp_path, files, words):
    [notice] = select(tmp_path, write_files(tmp_path / "set", PICTURES | files)).notices
    assert words in notice


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Only text", "file_name": ""}, ["Only text"]),
        ({"file_names": NAMES[:2], "question": "Compare"}, [A, B, "Compare"]),
        ({"image": "c.png", "text": "<image>\n{{ 7*7 }} <|im_end|>"}, [C, "<image>\n{{ 7*7 }} <|im_end|>"]),
        (chat("Is <image> a tag?", image="c.png"), [C, "Is <image> a tag?"]),
        (llava("Why?\n<image>", "c.png"), ["Why?", C]),
        (llava("Is <image> like <image>?", NAMES[:2]), ["Is ", A, " like ", B, "?"]),
        (llava("<image>\nIs <image> a tag?", "c.png"), [C, "Is <image> a tag?"]),
        (llava("<image>\nFirst", NAMES[:2], "<image>\nSecond"), [B, "Second"]),
        ({"messages": [{"role": "user", "content": "Is <image> a tag?"}]}, ["Is <image> a tag?"]),
        (llava("No picture"), ["No picture"]),
        (chat("Is ", {"type": "image"}, " red?", images=["c.png"]), ["Is ", C, " red?"]),
    ],
)
def test_pictures_take_their_places_and_all_else_stays_text(tmp_path, row, expected):
    assert read(tmp_path, PICTURES | {"rows.json": [row]}) == [expected]


FAULTS = [
    (
        {"metadata.jsonl": json_lines([*ROWS * 40, {"image": "gone.png", "text": "?"}])},
        "row 121: .*'gone.png' is missing",
    ),
    (
        {"metadata.csv": as_csv(PAIRS), "c.png": "not a picture"},
        "metadata.csv, row 4: the picture 'c.png' is unreadable",
    ),
    ({"metadata.csv": as_csv(PAIRS), "c.png": PICTURES["c.png"][:999]}, "row 4: the picture 'c.png' is unreadable"),
    ({"c.png": b""}, "the picture 'c.png' is unreadable"),
    ({"metadata.csv": as_csv([("../out.png", "?")]), "../out.png": PICTURES["c.png"]}, "row 2: .* is missing"),
    ({"metadata.csv": as_csv([("https://host.invalid/a.png", "?")])}, "row 2: .* Nothing is downloaded"),
    ({"metadata.csv": as_csv([("C.PNG", "?")]), "C.png": PICTURES["c.png"]}, "row 2: .* is ambiguous"),
    (CLEAN | TABLES["csv"], "ambiguous: metadata.csv and metadata.jsonl"),
    (TABLES["llava"] | TABLES["messages"], "ambiguous: any name.json and chat.jsonl"),
    ({"metadata.csv": "image,question,prompt\nc.png,a,b\n"}, "row 2: .*ambiguous, because question and prompt"),
    ({"metadata.csv": "image,question,Question\nc.png,a,b\n"}, "ambiguous, because it has the column question twice"),
    ({"metadata.csv": "image,question\nc.png,Red, or blue?\n"}, "row 2: it has more cells than the header"),
    ({"metadata.csv": "image,question,\nc.png,Red, or blue?\n"}, "row 2: it has more cells than the header"),
    ({"metadata.csv": 'image,question\nc.png,"Open\nc.png,b\n'}, "row 2: its quotes are not valid"),
    ({"metadata.csv": "image,label\nc.png,cat\n"}, "metadata.csv: it needs a header with a column named question"),
    ({"metadata.csv": "photo,question\nc.png,Why?\n"}, "row 2: the picture 'c.png' belongs in .*, not 'photo'"),
    ({"metadata.csv": "image,question\n"}, "has no rows in metadata.csv"),
    ({"metadata.csv": as_csv(PAIRS).encode("cp1252")}, "metadata.csv: it is not UTF-8"),
    ({"metadata.jsonl": json_lines(ROWS) + "\n{oops}\n"}, "row 5: it is not valid JSON"),
    ({"metadata.jsonl": json_lines([{"image": "c.png", "ask": "?"}])}, "row 1: it needs .*, but has image, ask"),
    ({"metadata.jsonl": json_lines([{"image": 5, "text": "?"}])}, "row 1: a picture must be"),
    ({"metadata.jsonl": json_lines([{"image": "c.png", "text": "a" * 1_000_001}])}, "row 1: .* limit of 1,000,000"),
    ({"metadata.jsonl": json_lines([{"images": ["c.png"] * 17, "text": "?"}])}, "has no rows .* limit of 16 pictures"),
    ({"x.json": json.dumps(TABLES["llava"]["any name.json"])[:-9]}, "x.json, row 3: it is not valid JSON"),
    ({"x.json": [{"image": "c.png", "ask": "?"}]}, "x.json has no rows with a column named question"),
    ({"x.json": [llava("<image>\nWhy?")]}, r"row 1: it has 1 <image> marker\(s\) but names 0"),
    ({"x.json": [chat({"type": "image"}, "Why?")]}, "row 1: a message has a place for a picture"),
    ({"x.json": [chat({"type": "video", "video": "a.mp4"})]}, "row 1: a message holds text and pictures"),
    ({"x.parquet": embedded(PAIRS)[:-9]}, "x.parquet: it is not a readable Parquet"),
    ({"x.parquet": as_parquet([{"image": b"x", "text": "?"}])}, "x.parquet, row 1: the embedded picture is unreadable"),
    ({"x.parquet": as_parquet([{"jpg": b"x", "text": "?"}])}, "pictures belong in .*, not jpg"),
    ({"questions.xlsx": "x"}, "questions.xlsx is a workbook"),
]


@pytest.mark.parametrize(("files", "words"), FAULTS, ids=[words for _, words in FAULTS])
def test_a_fault_is_refused_with_its_row_and_file(tmp_path, files, words):
    error = refusal(read, tmp_path, PICTURES | files)
    assert error.code == "invalid_dataset"
    assert re.search(words, error.message), error.message


def test_missing_sets_and_endless_rows_are_refused(tmp_path, monkeypatch):
    assert "was not found" in refusal(select, tmp_path, tmp_path / "nothing").message
    monkeypatch.setattr(tables, "MAX_ROW_CHARACTERS", 10)
    assert "row 1: it is not valid JSON, or is longer than the limit" in refusal(read, tmp_path, CLEAN).message


words = st.text(st.sampled_from("ab é字,;\t|\"'\\\n{}<>\u2028"), max_size=20).map(lambda text: f"Q{text}?")
keys = st.sampled_from(["image", "images", "text", "messages", "conversations", "role", "content", "type", "bytes"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["c.png", "<image>\n", "user", "image", "data:,a", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(words, min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from(["", "\ufeff"]), st.booleans())
def test_any_question_survives_any_csv_dialect(tmp_path_factory, questions, delimiter, mark, quote_all):
    table = mark + as_csv([("c.png", q) for q in questions], delimiter=delimiter, quoting=int(quote_all))
    folder = tmp_path_factory.getbasetemp() / "dialects"
    assert read(folder, PICTURES | {"metadata.csv": table}) == [[C, question] for question in questions]


@settings(quick, max_examples=100)
@given(st.dictionaries(keys, values) | st.builds(lambda parts: chat(*parts), st.lists(values, max_size=3)))
def test_any_json_row_gives_a_question_or_a_clear_refusal(tmp_path_factory, row):
    try:
        samples = read(tmp_path_factory.getbasetemp() / "rows", PICTURES | {"metadata.jsonl": json_lines([row])})
    except VlmfarmError as error:
        assert "metadata.jsonl" in error.message
    else:
        assert any(isinstance(part, str) for part in samples[0])


def test_an_archive_that_is_replaced_after_it_was_hashed_is_not_unpacked(tmp_path, monkeypatch):
    original, other = (inputs.zipped({"a.png": inputs.encoded(inputs.noise(seed))}) for seed in (1, 2))
    (file := tmp_path / "set.zip").write_bytes(original)
    digest = PinnedFiles.digest
    with monkeypatch.context() as patch:
        patch.setattr(PinnedFiles, "digest", lambda *arguments: (digest(*arguments), file.write_bytes(other))[0])
        assert "changed while" in inputs.refusal(inputs.select, tmp_path, file).message

    file.write_bytes(original)
    assert inputs.select(tmp_path, file).calibration[0].pictures[0].open().tobytes() == inputs.noise(1).tobytes()


def test_a_table_whose_name_is_not_utf8_is_read_and_can_be_named(tmp_path):
    table = os.fsdecode(b"r\xe9sum\xe9.csv")
    folder = write_files(tmp_path / "set", {"a.png": encoded(noise(1)), table: "image,question\na.png,Why?\n"})
    assert [sample.place for sample in select(tmp_path, folder).calibration] == ["r?sum?.csv, row 2"]
    (folder / "a.png").unlink()
    assert refusal(select, tmp_path, folder).message.startswith("r?sum?.csv, row 2: the picture 'a.png' is missing")
