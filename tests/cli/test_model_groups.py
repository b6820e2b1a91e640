"""The options of the `model` and `writer` config groups."""

import pytest
from hydra import compose, initialize_config_dir

from ctx_to_lora.assets import bundled
from ctx_to_lora.cli.hydra_launcher import register_schemas


@pytest.mark.parametrize(
    ("group", "option", "expected_name"),
    [
        ("model", "gemma-3-1b-it", "google/gemma-3-1b-it"),
        ("model", "smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("writer", "smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    ],
)
def test_an_option_names_its_model(group, option, expected_name):
    register_schemas()
    with initialize_config_dir(str(bundled("configs")), version_base="1.3"):
        assert compose("selfgen", [f"{group}={option}"])[group].name == expected_name


def test_the_smollm2_sizes_ship_the_same_chat_template():
    templates = [path.read_text() for path in (bundled("chat_templates") / "HuggingFaceTB").glob("SmolLM2-*.jinja")]
    assert templates == [templates[0]] * 2
