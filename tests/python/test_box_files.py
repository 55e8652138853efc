"""Files of boxes as people save them, and as they should not."""

import csv
import io
import json

import numpy as np
import pytest

from test_commands import kept_in, run
from test_files import HABITS

# Read in another order, format or grouping, these keep other boxes.
ROWS = [(10, 10, 14, 14, 0.5), (10, 10, 14, 15, 0.9), (10, 10, 14, 20, 0.7)]
KEPT = [1, 2]


def table(line, above="", rows=ROWS):
    """`line` has a field for each of a row's numbers."""
    names = ("x1", "y1", "x2", "y2", "s")
    fields = [dict(zip(names, row, strict=True)) for row in rows]
    return above + "".join(
        line.format(**row, w=row["x2"] - 10, h=row["y2"] - 10, n=index) + "\n"
        for index, row in enumerate(fields)
    )


PLAIN = "{x1},{y1},{x2},{y2},{s}"
HEADER = "x1,y1,x2,y2,score\n"
LABELLED = "x1,y1,x2,y2,score,label\n"
RESULTS = [
    {"image_id": 1, "category_id": 3, "bbox": [10, 10, 4, y2 - 10], "score": score}
    for *_, y2, score in ROWS
]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="boxes.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("habit", sorted(HABITS.keys() - {"comments"}))
def test_text_reads_like_the_clean_file(saved, habit):
    text = table("{s}, {x1}, {y1}, {w}, {h}, 🚗", "score, x, y, w, h, label\n")
    coco = json.dumps([{**each, "file": "🚗"} for each in RESULTS], indent=1, ensure_ascii=False)
    assert kept_in(saved(HABITS[habit](text), "a.CSV")) == KEPT
    assert kept_in(saved(HABITS[habit](coco), "a.JSON")) == KEPT


TABLES = {
    "no header": table(PLAIN),
    "spaces": table("  {x1}  {y1} {x2}\t{y2} {s} "),
    "bars": table(PLAIN).replace(",", "|"),
    "semicolons": table(PLAIN, "sep=;\n" + HEADER).replace(",", ";").replace(".", ","),
    "tabs and decimal commas": table(PLAIN).replace(",", "\t").replace(".", ","),
    "titles": table(PLAIN, f'Boxes of 3 May 2024\nRun,7\n,,\n27" screen\n{HEADER}px,px,px,px,\n'),
    "comments": table(PLAIN + ' # a, b, c, "\n#1,2,3,4,5', "# x y w h are in pixels\n"),
    "empty rows and cells": table(f",{PLAIN},,\n,,,,,,,", f",{HEADER}"),
    "all in quotes": table('"{x1}","{y1}","{x2}","{y2}","{s}"'),
    "newline in quotes": table(PLAIN + ',"a\r\n\n# 1,2,3,4,5 ""b"";;;"', LABELLED),
    "names with units": table("{s},{x1},{y1},{w},{h}", "Conf.,Left (px),Top (px),Width,Height\n"),
    "prefixes": table("{x1},{y1},{w},{h},{s}", "bbox_x,bbox_y,bb_width,Box height,score\n"),
    "a title of five words": table(PLAIN, "Boxes of image number three\n"),
    "commas that mark no thousands": table("-0,125\t{y1}\t1234,500\t{y2}\t{s}"),
    "corners from 0": table("{s}," + PLAIN[:-4], "score,x0,y0,x1,y1\n"),
    "numpy's header": table("{s} {x1} {y1} {w} {h}", "# score x y w h\n"),
    "numpy's header over commas": table("{s},{x1},{y1},{w},{h}", "# score x y w h\n"),
    "a header after #, repeated": table("#score,x,y,w,h\n{s},{x1},{y1},{w},{h}"),
    "tabs under a title": table(
        PLAIN + ",,a b", "Boxes of the first day\n" + LABELLED[:-1] + ",n\n"
    ).replace(",", "\t"),
    "row numbers": table("{n}," + PLAIN, "," + HEADER).replace(",", "\t"),
    "row numbers named #": table("{n}," + PLAIN, "#," + HEADER),
    "joined files": table(HEADER + PLAIN),
    "notes on some rows": table(PLAIN + ",", HEADER[:-1] + ",note\n").replace("9,", "9,good"),
    "spellings of a class": table(PLAIN + ",3").replace("9,3", "9,3.0"),
    "a repeated row": table(PLAIN, rows=ROWS + ROWS[1:]),
}


@pytest.mark.parametrize("form", TABLES)
def test_tables(saved, form):
    assert kept_in(saved(TABLES[form])) == KEPT


@pytest.mark.parametrize("name", ["a#{n}", "car #{n}", "#{n}", '"a\n{n}"', "900719925474099{n}2"])
def test_classes_that_differ_stay_apart(saved, name):
    assert kept_in(saved(table(f"{PLAIN},{name}", LABELLED))) == [1, 2, 0]


LABELS = ["a|b|c|d", "a; b; c; d", "1;2;3;4;5", "1 2 3 4 5", "a\tb\tc\td", "a, b, c, d",
          "#7", "#N/A", "Invoice #A17", "bus 12 #1", "12 #A", "a # b", '5" nail', "C#"]  # fmt: skip


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("place", [0, 5])
def test_what_a_label_holds_changes_no_row(saved, separator, place):
    for text_of_label in LABELS:
        rows = [["x1", "y1", "x2", "y2", "score"], [0, 0, 4, 4, 0.9], [0, 0, 4, 4, 0.8]]
        text = io.StringIO()
        for row, label in zip(rows, ["label", text_of_label, text_of_label + "2"], strict=True):
            csv.writer(text, delimiter=separator).writerow([*row[:place], label, *row[place:]])
        assert kept_in(saved(text.getvalue())) == [0, 1], text.getvalue()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (table(PLAIN, "#1,2,3,4,5\n# 1,2,3,4,5\n"), "line 1 (and 1 more) may be a box, but is"),
        (table(PLAIN, HEADER + "n/a,n/a,n/a,n/a,n/a\n"), "line 2 may be a box, but is skipped"),
        (table(PLAIN, "a,b,c,4,0.5,x\n"), "line 1 may be a box, but is skipped"),
        (table("#a," + PLAIN, "label," + HEADER), "line 2 (and 2 more) starts with #, but is read"),
    ],
)
def test_a_row_in_doubt_is_told_of(saved, text, warning):
    result = run("sievelet", "nms", saved(text))
    assert result.stdout.split() == ["1", "2"]
    assert f"warning: {warning}" in result.stderr


def test_a_box_is_read_though_a_comment_repeats_it(saved):
    assert kept_in(saved("# 1,2,3,4,0.5\n1,2,3,4,0.5\n")) == [0]


def test_an_image_without_boxes_counts_as_a_row(saved):
    text = table("b.jpg," + PLAIN, f"image,{HEADER}a.jpg,,,,,\n") + "c.jpg,,,,,\n"
    result = run("sievelet", "nms", saved(text))
    assert result.stdout.split() == ["2", "3"]
    assert result.stderr.startswith("kept 2 of 3 boxes")


@pytest.mark.parametrize("name", ["frame_index", "Frame number", "frame", "image_idx", "page"])
def test_names_of_an_image(saved, name):
    assert kept_in(saved(table(PLAIN + ",{n}", f"{HEADER[:-1]},{name}\n"))) == [0, 1, 2]


def test_a_video_and_a_frame_name_an_image_together(saved):
    rows = "".join(f"{image},0,0,4,4,0.5\n" for image in ("a,1", "a,2", "b,1", "a,1.0"))
    assert kept_in(saved(f"video,frame_index,{HEADER}{rows}")) == [0, 1, 2]


YOLO = [
    [0, 0.31, 0.4, 0.2, 0.3, 0.61],
    [0, 0.32, 0.4, 0.2, 0.3, 0.93],
    [0, 0.7, 0.6, 0.1, 0.4, 0.8],
]


@pytest.mark.parametrize("name", ["a.txt", "a.npy"])
@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (YOLO, [], "as YOLO writes them"),
        (YOLO, ["--box-format", "cxcywh", "--agnostic"], "as YOLO writes them"),
        ([row[:5] for row in YOLO], ["--box-format", "cxcywh"], "as YOLO writes them"),
        ([[2, 10, 10, 40, 40, 0.9]], [], "the class of box 0 is a fraction"),
        ([[0, 0, 9, 9, 0.9], [50, 50, 9, 9, 0.8]], [], "1 of 2 boxes end before they begin"),
    ],
)
def test_columns_that_seem_misread_are_refused(tmp_path, name, rows, flags, cause):
    (np.save if name.endswith("npy") else np.savetxt)(tmp_path / name, rows)
    assert cause in run("sievelet", "nms", tmp_path / name, *flags, status=1).stderr


def test_the_remedies_for_misread_columns_work(saved, tmp_path):
    np.savetxt(tmp_path / "a.txt", YOLO, header="class cx cy w h conf", comments="")
    assert kept_in(tmp_path / "a.txt") == [1, 2]
    sizes = saved("50,50,9,9,0.9\n50,50,9,9,0.8\n")
    assert kept_in(sizes, "--box-format", "xywh") == [0]
    result = run("sievelet", "nms", sizes, "--box-format", "xyxy")
    assert "warning: 2 of 2 boxes end before they begin" in result.stderr


def test_a_class_may_be_named_total(saved):
    assert kept_in(saved(table("total," + PLAIN, "label," + HEADER))) == KEPT


def test_unknown_names_of_coordinates_need_a_format(saved):
    path = saved(table("{x1},{y1},{w},{h},{s}", "X,Y,Breite,Höhe,Score\n"))
    assert "or --box-format" in run("sievelet", "nms", path, status=1).stderr
    assert kept_in(path, "--box-format", "xywh") == KEPT


def test_what_may_not_be_meant_is_told(saved):
    text = table(PLAIN + ",car,a", LABELLED[:-1] + ",photo\n").replace("9,car", "9,Car")
    result = run("sievelet", "nms", saved(text))
    assert result.stdout.split() == ["1", "2", "0"]
    assert 'the classes "Car" and "car" are kept apart' in result.stderr
    assert 'these columns are not used: "photo"' in result.stderr


@pytest.mark.parametrize("label", ["car\0", "c\tar", "c ar"])
def test_a_label_that_differs_unseen_is_told(saved, label):
    text = table(PLAIN + ",car", LABELLED).replace("9,car", f"9,{label}")
    assert "are kept apart" in run("sievelet", "nms", saved(text)).stderr


def test_each_image_of_a_table_is_on_its_own(saved):
    text = table("{n}.jpg," + PLAIN, "filename," + HEADER).replace("2.jpg", "0.jpg")
    assert kept_in(saved(text)) == [2, 0, 1]


def test_classes_with_scores_from_a_second_file(saved, tmp_path):
    np.save(tmp_path / "scores.npy", np.array(ROWS)[:, 4])
    path = saved(table("{x1},{y1},{x2},{y2},{n}", "x1,y1,x2,y2,class\n"))
    assert kept_in(path, tmp_path / "scores.npy") == [1, 2, 0]


@pytest.mark.parametrize(("name", "text"), [("a.csv", ""), ("a.csv", HEADER), ("a.json", "[]")])
def test_no_boxes(saved, name, text):
    assert kept_in(saved(text, name)) == []


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8", ">i2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "a.npy", (np.array(ROWS) * 10).astype(dtype, order=order))
    assert kept_in(tmp_path / "a.npy") == KEPT


DOCUMENTS = {
    "annotations": json.dumps(
        {"info": {"annotations": []}, "annotations": RESULTS, "images": [{"id": 1}]}
    ),
    "masks": json.dumps([{"mask": {"bbox": [[1]], "score": 0}, **each} for each in RESULTS]),
    "comments": '// "\n' + json.dumps(RESULTS).replace(",", ", /* ] */"),
    "numbers in quotes": json.dumps([{**each, "score": str(each["score"])} for each in RESULTS]),
    "spellings of a class": json.dumps(RESULTS).replace(": 3", ": 3.0", 1),
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_coco(saved, form):
    assert kept_in(saved(DOCUMENTS[form], "a.json")) == KEPT


@pytest.mark.parametrize("name", ["kept.json", "a.json"])
def test_coco_results_are_written_as_they_came(saved, name):
    results = [{**each, "mask": {"counts": ']}\\"é'}, "id": 10**30} for each in RESULTS]
    kept = [results[index] for index in KEPT]
    for wrap in (list, lambda part: {"images": [1], "annotations": part, "categories": []}):
        path = saved(json.dumps(wrap(results), indent=1, ensure_ascii=False), "a.json")
        kept_in(path, "-o", path.with_name(name))
        assert json.loads(path.with_name(name).read_bytes()) == wrap(kept)


def test_indices_are_json_too_and_never_replace_their_input(saved):
    path = saved(table(PLAIN))
    kept_in(path, "-o", path.with_name("kept.json"))
    assert json.loads(path.with_name("kept.json").read_text()) == KEPT
    assert "which is an input" in run("sievelet", "nms", path, "-o", path, status=1).stderr
    assert path.read_text() == table(PLAIN)


def test_each_image_and_category_of_coco_is_on_its_own(saved):
    rows = [(1, 1, 0.5), (1, 1, 0.9), (1, 2, 0.7), (2, 1, 0.1)]
    results = [
        {"image_id": i, "category_id": c, "bbox": [9, 9, 4, 4], "score": s} for i, c, s in rows
    ]
    path = saved(json.dumps(results), "a.json")
    assert kept_in(path) == [1, 2, 3]
    assert kept_in(path, "--agnostic") == [1, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('0,0,1,1,0.5,"a\r\nb"\r0,0,x,1,0.5,a\n', 'a.csv:3: cell 3 is "x"'),
        ("0,x,y,z,0.5\n0,0,1,1,0.5\n", 'a.csv:1: cell 2 is "x"'),
        ("0\t0\t1,234\t1\t0.5\n", 'a.csv:1: cell 3 is "1,234"'),
        (HEADER + "#DIV/0!,0,1,1,0.5\n", 'a.csv:2: cell 1 is "#DIV/0!"'),
        ("0,0,1,1,NaN\n", 'a.csv:1: cell 5 is "NaN"'),
        ("file," + HEADER + "a,0,0,1,1,1\n" * 2 + "Total,0,0,2,2,2\n", "a.csv:4: this row adds up"),
        ("0,0,1,1,0.5\nend\n", "a.csv:2: there is 1 cell; expected 5"),
        ("0,0,1,1,0.5\n0;0;1;1;0.5\n", "a.csv:2: there is 1 cell; expected 5"),
        ("0,0,1e39,1,0.5\n", "that float32 can hold"),
        ('0,0,1,1,0.5,a\n0,0,1,1,0.5,"a\n0,0,1,1,0.5,"b"\n', "a.csv:2: a quote is opened"),
        (",a,b,c,d,e\n0,0,0,1,1,0.5\n", "may be a row number"),
        (",0,1,2,3,4\n0,0,0,1,1,0.5\n", "may be a row number"),
        ("0,1,2,3,4\n0,0,1,1,0.5\n", "a.csv:1: 0, 1, 2, 3, 4 may be a box or the columns' numbers"),
        ("score,a,b,c,d\n0.5,0,0,1,1\n", "does not say which columns are the coordinates"),
        ("x1,y1,x2,y2,score,Score\n", "a.csv:1: two columns are named score"),
        (HEADER + "1,0,0,1,1,0.5\n", "a.csv:2: there are 6 cells; expected 5"),
        (HEADER + "0,0,1,1,0.5\n0,0,1,0.5\n", "a.csv:3: there are 4 cells; expected 5"),
        ("only words\n", "a.csv:1: there is no row of numbers"),
        ("0,0,1,1\n", "has no scores"),
        ("," * 16384, "more than 16384 cells"),
        (b"\xff\xfe\x00\xd8a\x00", "starts as UTF-16"),
        ('[\n{"bbox":\n[1]}]', "a.json:2: result 0 lacks"),
        ('[{"score": 1, "bbox": [1, 2, 3, 4, 5]}]', "result 0 lacks"),
        ('[{"score": 1,\n"Score": 2}]', 'a.json:2: result 0 has "score" twice'),
        ('[{"image_id": [1]}]', "expected a number or a string"),
        ("[\n\n\x1b]", "a.json:3: this is not JSON"),
        ('[{"a": ' + "[" * 99, "nests deeper than 32"),
        ('{"images": []}', "no list of results"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_file_is_refused_and_leaves_the_output_alone(saved, text, message):
    path = saved(text, "a.json" if text[0] in ("[", "{") else "a.csv")
    out = saved("before", "out")
    assert message in run("sievelet", "nms", path, "-o", out, status=1).stderr
    assert out.read_text() == "before"
