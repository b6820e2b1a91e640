import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from ctx_to_lora.cli.overrides import quote_override


def parse_override(value, is_sweep=False):
    (override,) = OverridesParser.create().parse_overrides([quote_override(f"data.train={value}", is_sweep)])
    if is_sweep:
        return list(override.sweep_iterator(lambda element: getattr(element, "text", element)))
    return OmegaConf.to_container(OmegaConf.create({"key": override.value()}), resolve=True)["key"]


@pytest.mark.parametrize(
    "name", ["données.jsonl", "qa (1).csv", "[old] it's.csv", "a,b.jsonl", "lr=1.jsonl", "1.10", "${x}.csv", "a\\"]
)
def test_the_name_of_any_existing_file_is_taken_literally(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    assert parse_override(name) == name


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("runs/résumé (2)", "runs/résumé (2)"),
        ("train[:10%]", "train[:10%]"),
        ("'train[:10%]'", "train[:10%]"),
        ("[问答.jsonl, b.jsonl]", ["问答.jsonl", "b.jsonl"]),
        ("[{source:é.jsonl,weight:3}]", [{"source": "é.jsonl", "weight": 3}]),
        ("null", None),
        ("", ""),
    ],
)
def test_other_values(value, expected):
    assert parse_override(value) == expected


def test_a_sweep_keeps_its_values():
    assert parse_override("é.jsonl,b.jsonl", is_sweep=True) == ["é.jsonl", "b.jsonl"]
    assert parse_override("range(1,3)", is_sweep=True) == [1, 2]
