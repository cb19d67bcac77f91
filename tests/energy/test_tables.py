import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snn_energy import TableError, load_table, table_names

OWN = """schema_version = 1
name = "puce à moi"
[costs]
ac = { value = 2, unit = "fJ", source = "measured" }
mac = { value = 0.5, unit = "nJ", source = "measured" }
"""


@pytest.mark.parametrize(
    ("name", "ac", "mac"),
    [
        ("45nm-fp32", 0.9, 4.6),
        ("45nm-fp16", 0.4, 1.5),
        ("45nm-int32", 0.1, 3.2),
        ("45nm-int8", 0.03, 0.23),
        ("45nm-memory", 0.9, 4.6),
        ("rolls", 0.077, 4.6),
        ("loihi1", 23.6, 4.6),
        ("loihi1-sanafe", 35.5, 4.6),
    ],
)
def test_built_in_tables(name, ac, mac):
    table = load_table(name)
    assert table.name == name and name in table_names()
    assert table.price({"ac": 1e12, "mac": 2e12}) == pytest.approx(ac + 2 * mac)


def test_the_default_gives_the_papers_energy_row():
    for ac, mac, millijoules in (
        (141.2e6, 53.99e6, 0.375),
        (1.23e9, 514.81e6, 3.475),
        (1.62e9, 956.4e6, 5.857),
    ):
        assert round(load_table().price({"ac": ac, "mac": mac}) * 1e3, 3) == millijoules


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "ma puce é.toml"
    path.write_text(OWN, encoding="utf-8-sig", newline="\r\n")
    table = load_table(path)
    assert table.name == "puce à moi" and table.price({"ac": 1e15, "mac": 1e9}) == pytest.approx(2.5)


def test_the_stored_table_opens(request):
    table = load_table(request.config.rootpath / "tests/fixtures/cost_table_v1.toml")
    assert table.price({"ac": 1e12, "neuron_updates": 1e12}) == pytest.approx(12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "schema_version: Field required"),
        (OWN[:-9].encode(), "not valid TOML"),
        (OWN.encode("utf-16"), "save it as UTF-8"),
        (OWN.replace("= 1", "= 2").encode(), "schema_version"),
        (OWN.replace("mac =", "spikes =").encode(), "needs both"),
        (OWN.replace("mac =", "macs =").encode(), "costs.macs"),
        (OWN.replace("fJ", "eV").encode(), "costs.ac.unit"),
        (OWN.replace("= 2", "= -2").encode(), "costs.ac.value"),
        (OWN.replace("= 2", "= nan").encode(), "costs.ac.value"),
        (OWN.replace("= 2", "= true").encode(), "costs.ac.value"),
        (OWN.replace('"measured"', '""').encode(), "costs.ac.source"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 30_000, "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables_name_the_cause(tmp_path, content, message):
    (tmp_path / "table.toml").write_bytes(content)
    with pytest.raises(TableError, match=message):
        load_table(tmp_path / "table.toml")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(OWN)), st.integers(0, 12), st.binary(max_size=6))
def test_damaged_tables_load_or_are_refused(tmp_path_factory, start, length, patch):
    path, clean = tmp_path_factory.getbasetemp() / "damaged.toml", OWN.encode()
    path.write_bytes(clean[:start] + patch + clean[start + length :])
    with contextlib.suppress(TableError):
        assert load_table(path).price({"ac": 1, "mac": 1}) >= 0


def test_the_sanafe_table_meets_a_run_of_that_simulator():
    """sanafe 2.2.13 gave 35.554 µJ for three dense layers of 128 neurons on one core, over 200 steps."""
    counts = {"ac": 811_008, "neuron_updates": 76_800, "spikes": 8_558}
    assert load_table("loihi1-sanafe").price(counts) == pytest.approx(35.554e-6, rel=0.011)
