"""The package as a new user installs it: a wheel built from the sdist, and run from an empty directory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ctx_to_lora import ContextModel
from ctx_to_lora.assets import SHIPPED
from ctx_to_lora.cli.main import EXPERIMENTS, TOOLS
from ctx_to_lora.data import ChatFormat

ROOT = Path(__file__).parent.parent
PRINT_HELP = """
import sys
from ctx_to_lora.cli.main import main

for command in sys.argv[1:]:
    try:
        main([command, "--help"])
    except SystemExit as stopped:
        assert not stopped.code
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT], check=True)
    [wheel] = directory.glob("*.whl")
    options = ["--quiet", "--no-deps", "--no-index", "--target", directory / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    return directory / "site"


@pytest.fixture
def python(site, tmp_path):
    def run_command(*arguments):
        settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "capture_output": True}
        done = subprocess.run([sys.executable, *arguments], text=True, check=False, **settings)
        assert done.returncode == 0, done.stderr
        return done

    return run_command


def test_the_installed_copy_is_the_one_that_runs(python, site):
    assert python("-c", "from ctx_to_lora.assets import bundled; print(bundled('data'))").stdout.startswith(str(site))


def test_ask_works_with_no_training(python, site):
    document = site / "ctx_to_lora/bundled/data/harbor_library.md"
    question = "In what year did the library open?"
    model = ContextModel.from_pretrained(SHIPPED)
    expected = model.generate(question, model.build_index(document.read_text()))
    assert python(site / "bin/ctx-to-lora", "ask", document, question).stdout == expected + "\n"
    assert (site / "ctx_to_lora/bundled/data/smollm2-135m-squad/hypernet.safetensors").exists()


def test_packing_stats_finds_its_configs_and_needs_no_torch(python, site, tmp_path):
    ChatFormat.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # a tokenizer's first use imports torch
    job = ["packing-stats", "experiment=demo", "out=stats"]
    assert " torch\n" not in python("-X", "importtime", site / "bin/ctx-to-lora", *job).stderr
    assert json.loads((tmp_path / "stats/result.json").read_text())["documents"] == 800


def test_the_demo_trains(python, site, llama, tmp_path):
    short = [f"model.name={llama}", "train.max_steps=2", "eval.documents=2", "eval.max_new_tokens=2"]
    python(site / "bin/ctx-to-lora", "train", "experiment=demo", *short, "out=demo")
    assert (tmp_path / "demo/adapter/adapter_model.safetensors").exists()


def test_help_needs_no_torch(python):
    done = python("-X", "importtime", "-c", PRINT_HELP, *EXPERIMENTS, *TOOLS)
    assert re.findall(r"usage: ctx-to-lora (\S+)", done.stdout) == [*EXPERIMENTS, *TOOLS]
    assert " torch\n" not in done.stderr
