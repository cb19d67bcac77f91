"""CSV and TSV: samples, series, events and labels, as programs and spreadsheets save them."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from snn_deploy import DeployError, Events
from snn_deploy.data import open_samples
from snn_deploy.data.text import rows, sheet
from tests.data.reading import choices, holds, read

X = np.array([[0.5, -1.25, 1200.5], [2, 0.125, 7], [-3.5, 4, 0.75], [1, 1.5, -2], [6.25, 0, 3], [8, 9.5, 1]])
Y = [0, 1, 2, 0, 1, 2]
WORDS = ["walk", "run", "sit down", "walk", "run", "sit down"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="t.csv", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def lines(*columns):
    cells = np.column_stack([np.asarray(column, object) for column in columns])
    return "".join(
        ",".join(f"{c:g}" if isinstance(c, float) else str(c) for c in row) + "\n" for row in cells
    )


HEADER, BODY = "a,b,c,label\n", lines(X, Y)
CLEAN = HEADER + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   ").replace("\n", "\n  "),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "excel's hint": "sep=;\n" + GERMAN,
    "title": "Run 7, second day,,\n,,,\n" + CLEAN,
    "settings": "device,IMU\nrate,100\n\n" + CLEAN,
    "comments": "# by logger 2\n" + CLEAN + "# end\n",
    "numpy's header": "# " + CLEAN,
    "groups and units": "Input,,,Output\n" + HEADER + "g,g,Pa,-\n" + BODY,
    "empty rows": CLEAN.replace("\n", "\n\n", 3) + ",,,\n,,,\n   \n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "label first": "Class ,a,b,c\n" + lines(Y, X),
    "remarks": "a,b,c,label,note\n" + BODY.replace("\n", ',"fine; dry"\n'),
    "pandas' index": "," + HEADER + lines([7, 3, 9, 0, 1, 4], X, Y),
    "pandas' names": "0,1,2,label\n" + BODY,
    "r's row names": HEADER + lines(range(1, 7), X, Y),
    "ids": "id," + HEADER + lines(range(10, 16), X, Y),
    "y": "x1,x2,x3,y\n" + BODY,
    "typeset minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_reads_as_the_clean_one(text):
    holds(saved(text), X, Y)


def test_a_code_page_matters_only_in_labels():
    holds(saved("a °C,b,c,label\n" + BODY, encoding="cp1252"), X, Y)
    with pytest.raises(DeployError, match="not UTF-8"):
        read(saved("a,label\n1.5,café\n2,thé\n", encoding="cp1252"))
    with pytest.raises(DeployError, match="save it as CSV in UTF-8"):
        read(saved(CLEAN, encoding="utf-16"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.125", ""), "line 3 .* nothing in column b"),
        (CLEAN.replace("0.125", "#DIV/0!"), "line 3 .*#DIV/0!"),
        (CLEAN.replace("0.125", "inf"), "line 3 .*inf"),
        (CLEAN.replace("0.125", "1_0"), "line 3 .*1_0"),
        (lines(X).replace("-1.25", "n/a"), "line 1 .*n/a"),
        (lines(X).replace("0.5,", "", 1), "line 1 "),
        ("label,a,b,c\n" + lines(WORDS, X).replace("0.5,", "", 1), "line 2 "),
        ("a,b,label\n1 g,2,0\n3 g,4,1\n", "line 2 .*1 g"),
        (GERMAN.replace("0,125", "0.125"), "line 3 .*another decimal mark"),
        (CLEAN.replace("0.125", "0,125"), "line 3 .* 5 values"),
        (CLEAN + CLEAN, "line 8 .*'a'"),
        ("label,a,b,c\n" + lines(WORDS, X) + "Total,1,2,3\n", "line 8 .* totals"),
        ("a,label\n" + lines(X[:, 0], WORDS).replace("run", '"run', 1), "line 3 .* quote"),
        ("a,label\n" + lines(X[:, 0], WORDS).replace("run", "Run", 1), "'Run' and 'run'"),
        ("value\n1,5\n2,25\n3\n4,5\n", "decimal commas"),
        (HEADER, "no samples"),
        ("\n,,\n", "no rows"),
        ("t,x,y,p\n1,2,3,0\n", "sensor"),
    ],
)
def test_a_fault_is_named(text, cause):
    with pytest.raises(DeployError, match=cause):
        read(saved(text))


def test_a_mark_that_may_be_either_is_asked_for():
    decimals, thousands = choices(saved("a;b;label\n1,250;12;0\n3;2,500;1\n"), "1,250")
    holds(decimals, [[1.25, 12], [3, 2.5]], [0, 1])
    holds(thousands, [[1250, 12], [3, 2500]], [0, 1])
    holds(saved("a;label\n" + "1,250;0\n" * 9000 + "0,5;1\n"), [[1.25]] * 9000 + [[0.5]], [0] * 9000 + [1])


def test_a_first_row_that_counts_is_a_header_or_a_question():
    holds(saved("0,1,2\n" + lines(X)), X)
    with_names, without = choices(saved("0,1,2\n5000,6,7000\n"), "pandas")
    holds(with_names, [[5000, 6, 7000]])
    holds(without + ":label=none", [[0, 1, 2], [5000, 6, 7000]])


def test_labels_without_a_usual_name_are_asked_for():
    holds(saved(lines(X)), X)
    first, none = choices(saved(lines(Y, X)))
    holds(first, X, Y)
    holds(none, np.column_stack([Y, X]))
    holds(choices(saved("a,b,c,activity\n" + lines(X, WORDS)))[0], X, WORDS)
    holds("t.csv", X, WORDS, labels="t.csv:activity")
    holds("t.csv:x=c,1-2:label=none", X[:, [2, 0, 1]])
    assert choices(saved("a,class,target\n" + lines(X[:, 0], Y, Y)))[:2] == [
        "t.csv:label=class",
        "t.csv:label=target",
    ]


def test_columns_that_are_inputs_are_not_asked_about():
    holds(saved("x,y,z\n" + lines(X)), X)
    holds(saved("in0,in1,in2\n" + lines(Y, Y, Y)), np.column_stack([Y] * 3))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("t.csv:label=kind", "a, b, c, label"),
        ("t.csv:x=2-9", "from 1 to 4"),
        ("t.csv:lable=a", "sets lable"),
        ("t.csv:p=a", "takes only"),
    ],
)
def test_a_wrong_selection_lists_the_right_ones(spec, cause):
    saved(CLEAN)
    with pytest.raises(DeployError, match=cause):
        read(spec)


def test_a_series_is_known_by_its_time():
    holds(saved("Time (s),a,b,c\n" + lines(np.arange(6) / 4, X)), X[None])
    holds(saved("time,a,b,c\n" + lines([f"2024-01-0{9 - n} 10:00" for n in range(6)], X)), X[None, ::-1])
    holds(saved("t,a,b,c,label\n" + lines([0, 1, 2] * 2, X, [2, 2, 2, 0, 0, 0])), X.reshape(2, 3, 3), [2, 0])
    holds(saved(lines(X)) + ":sample=file", X[None])


def test_series_are_gathered_by_name_and_put_in_time():
    table = saved(
        "trial,step,a,b,c,label\n" + lines(list("baabab"), [0, 2, 0, 1, 1, 2], X, [*"évvév", "e\u0301"])
    )
    holds(table, X[[[0, 3, 5], [2, 4, 1]]], ["é", "v"])
    table = saved("sample,a,b,c,label\n" + lines([5, 5, 5, 5, 6, 6], X, [0, 0, 0, 0, 2, 2]))
    with pytest.raises(DeployError, match=r"from 2 to 4 steps.*length=4"):
        read(table)
    holds(table + ":length=3", [X[:3], [X[4], X[5], [0, 0, 0]]], [0, 2])


def test_trials_of_two_subjects_are_not_merged():
    table = saved(
        "who,trial,t,a\n" + lines(list("aaaabbbb"), [1, 1, 2, 2] * 2, [0, 1] * 4, np.arange(8) + 0.5)
    )
    with pytest.raises(DeployError, match="sample=subject,trial"):
        read(table)
    holds(table + ":sample=who,trial", np.arange(8).reshape(4, 2, 1) + 0.5)


def test_samples_or_a_series_is_asked():
    each_row, series = choices(saved("time,a,b,c,label\n" + lines(range(6), X, Y)))
    holds(each_row, X, Y)
    holds(series, X[None], [Y])
    _, time_as_input, _ = choices(saved("T,a,b,label\n" + lines(X, Y)), "neither rise")
    holds(time_as_input, X, Y)
    _, by_id = choices(saved("id,a,b,c\n" + lines([1, 1, 1, 2, 2, 2], X)))
    holds(by_id, X.reshape(2, 3, 3))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (lines(Y), Y),
        (lines(WORDS), WORDS),
        ("\ufeffResults\r\n\r\nLabel\r\n" + lines(WORDS).replace("\n", " \r\n"), WORDS),
        (" ".join(map(str, Y)), Y),
        (",".join(WORDS), WORDS),
        ("kind\n" + lines(Y), Y),
        (",0\n" + lines([5, 3, 0, 1, 2, 4], Y), Y),
        ("id;note;class\n" + lines(range(6), WORDS, Y).replace(",", ";"), Y),
        (lines(range(6), WORDS), WORDS),
        (lines(np.eye(3)[Y]), Y),
        (lines(np.add(Y, 1)), list("123123")),
    ],
)
def test_labels_as_text(text, labels):
    holds(X, X, labels, labels=saved(text, "y.txt"))


def test_labels_in_a_doubtful_order_or_under_an_unknown_name_are_not_paired():
    [answer] = choices(X, labels=saved("kind\n" + lines(WORDS)))
    holds(X, X, WORDS, labels=answer)
    with pytest.raises(DeployError, match="another order"):
        read(X, labels=saved("id,label\n" + lines([1, 0, 2, 3, 4, 5], Y)))


def test_labels_are_found_beside_the_samples_and_joined_by_id():
    saved("series_id,a,b,c\n" + lines([7, 7, 8, 8, 9, 9], X), "X_test.csv")
    saved("series_id,surface\n9,wood\n7,tile\n8,wood\n", "y_test.csv")
    holds("X_test.csv", X.reshape(3, 2, 3), ["tile", "wood", "wood"])
    for axis in "xyz":
        saved(lines(X), f"acc_{axis}.txt")
    holds("acc_x.txt", X)


def test_the_files_of_a_pattern_share_their_classes():
    saved(HEADER + lines(X[:2], WORDS[:2]), "part1.csv")
    saved(HEADER + lines(X[2:], WORDS[2:]), "part2.csv")
    holds("part*.csv", X, WORDS)
    saved("c,b,a,label\n" + lines(X[2:, ::-1], WORDS[2:]), "part2.csv")
    with pytest.raises(DeployError, match=r"column c where part1.csv has a"):
        read("part*.csv")
    holds("part*.csv:x=a,b,c", X, WORDS)


EVENTS = np.array([[3, 0, 100, 1], [1, 1, 1500, 0], [1, 1, 1700, 0], [0, 1, 2900, 1]])  # x, y, t, p
FRAMES = np.zeros((3, 2, 2, 4))
np.add.at(FRAMES, (EVENTS[:, 2] // 1000, EVENTS[:, 3], EVENTS[:, 1], EVENTS[:, 0]), 1)
camera = partial(Events, sensor=(2, 2, 4), steps=3, bin="1ms")


@pytest.mark.parametrize(
    "text",
    [
        "x,y,t,p\n" + lines(EVENTS),
        lines(EVENTS),
        lines(EVENTS[:, [0, 1, 3, 2]]),
        lines(EVENTS[:, 2] / 1e6, EVENTS[:, [0, 1, 3]]).replace(",", " "),
        ("Time [ms],X,Y,Polarity\n" + lines(EVENTS[:, 2] / 1e3, EVENTS[:, [0, 1, 3]]))
        .replace(",", ";")
        .replace(".", ","),
        "t_ns,x,y,on\n" + lines(EVENTS[:, 2] * 1000, EVENTS[:, :2], EVENTS[:, 3] == 1),
    ],
)
def test_a_table_of_events(text):
    holds(camera(saved(text)), FRAMES[None])


def test_recordings_in_one_table_and_in_class_folders():
    both = lines(["r1"] * 4 + ["r2"] * 2, np.vstack([EVENTS, EVENTS[1:3]]), ["up"] * 4 + ["down"] * 2)
    frames = [FRAMES, FRAMES * (np.arange(3) == 1)[:, None, None, None]]
    holds(camera(saved("recording,x,y,t,p,label\n" + both)), frames, ["up", "down"])
    named, _ = choices(saved("take,x,y,t,p,label\n" + both), opener=camera)
    holds(camera(named), frames, ["up", "down"])
    saved("x,y,t,p\n" + lines(EVENTS), "set/a/1.csv")
    saved("x,y,t,p\n" + lines(EVENTS[1:3]), "set/b/1.csv")
    saved("x,y,t,p\n", "set/b/2.csv")
    holds(camera("set"), [*frames, 0 * FRAMES], ["a", "b", "b"])


def test_two_whole_columns_of_spikes_are_asked_about():
    ear = partial(Events, sensor=4, steps=3, bin="1ms")
    _, channel_first = choices(saved(lines(EVENTS[:, [0, 2]])), opener=ear)
    holds(ear(channel_first), FRAMES.sum((1, 2))[None])
    holds(ear(saved(lines(EVENTS[:, 0], EVENTS[:, 2] / 1e6))), FRAMES.sum((1, 2))[None])


@pytest.mark.parametrize(
    ("module", "limit"), [(rows, "MAX_BYTES"), (rows, "MAX_LINE"), (sheet, "MAX_COLUMNS")]
)
def test_limits(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(DeployError, match="limit"):
        read(saved(CLEAN))


@pytest.mark.parametrize("opener", [open_samples, camera, lambda name: open_samples(X, labels=name)])
def test_fuzzed_tables_are_read_or_refused(opener):
    rng, pieces = np.random.default_rng(0), [*',;\t" \n\n#.-01e', "", "label", "t", "id", "sample", "nan"]
    texts = [*SAVED_AS.values(), lines(EVENTS), "x,y,t,p\n" + lines(EVENTS), lines(WORDS)]
    for trial in range(300):
        text = texts[trial % len(texts)][: rng.integers(1, 200)]
        for place in rng.integers(len(text), size=rng.integers(3)):
            text = text[:place] + rng.choice(pieces) + text[place + rng.integers(3) :]
        try:
            assert np.isfinite(read(opener(saved(text)))[0]).all()
        except DeployError as error:
            assert "t.csv" in str(error) or "the data" in str(error)
