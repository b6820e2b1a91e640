"""The settings that each hypernetwork and experiment composes to."""

import re
from dataclasses import replace

import pytest
from hydra import compose, initialize_config_dir

from ctx_to_lora.assets import SHIPPED, bundled
from ctx_to_lora.cli.hydra_launcher import register_schemas, to_job
from ctx_to_lora.cli.inherited_settings import select_default_hypernet
from ctx_to_lora.cli.main import main
from ctx_to_lora.data import read_documents
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig, PointerConfig
from ctx_to_lora.train.auxiliary_texts import AuxiliaryTexts
from ctx_to_lora.train.config import TrainConfig
from tests.tiny_models import MICRO, load_base, save_llama


def compose_job(*overrides):
    register_schemas()
    with initialize_config_dir(str(bundled("configs")), version_base="1.3"):
        return to_job(compose("job", list(overrides)))


@pytest.mark.parametrize("experiment", [None, "docs", "docs_cpu", "gemma_1gpu", "gemma_8gpu"])
def test_the_default_and_its_experiments_have_the_pointers_recipe(experiment):
    job = compose_job(*[f"experiment={experiment}"] if experiment else [])
    smaller = {"steering_layers": 3, "width": 256, "blocks": 2} if experiment == "docs_cpu" else {}
    assert job.hypernet == PointerConfig(**smaller)
    assert (job.train.optimizer, job.train.lr, job.train.join_share) == ("muon", 5e-3, 0.1)
    assert job.train.unrelated == ["bundled/general_prompts.txt"]


def test_the_shipped_checkpoint_has_the_default_settings():
    config = checkpoint.Checkpoint.open(SHIPPED).config
    assert replace(config, layers=None, feature_layers=None) == PointerConfig()


def test_the_default_unrelated_prompts_do_not_overlap_the_probes():
    [prompts] = AuxiliaryTexts.read(compose_job().train, ".").unrelated
    probes = {qa.question for document in read_documents("generated/unrelated") for qa in document.qas}
    assert len(prompts) > 400 and probes and probes.isdisjoint(prompts)


@pytest.mark.parametrize("override", ["experiment=demo", "hypernet=memory_plain", "hypernet=perceiver"])
def test_the_pointers_training_settings_do_not_apply_to_other_hypernetworks(override):
    assert compose_job(override).train == TrainConfig(betas=list(TrainConfig.betas))


def test_the_demo_keeps_the_memory_hypernetwork_without_search():
    assert compose_job("experiment=demo").hypernet == MemoryConfig()


def test_the_memory_hypernetwork_defaults_to_the_squad_recipe(tmp_path):
    default, squad = compose_job("hypernet=memory"), compose_job("experiment=squad_cpu")
    assert default.train == replace(squad.train, cache_gb=default.train.cache_gb)
    base = load_base(save_llama(tmp_path, **MICRO | {"num_hidden_layers": 30, "intermediate_size": 128}))
    assert checkpoint.build(default.hypernet, base).config == checkpoint.build(squad.hypernet, base).config


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "pointer"),
        (["checkpoint=./absent"], "pointer"),
        (["checkpoint=smollm2-135m-docs"], "pointer"),
        (["checkpoint=smollm2-135m-squad"], "memory"),
        (["-m", "checkpoint=smollm2-135m-squad,./other"], "memory"),
    ],
)
def test_a_checkpoint_selects_the_training_settings_of_its_kind(arguments, expected):
    assert select_default_hypernet(arguments, "-m" in arguments) == expected


def test_a_key_of_another_hypernetwork_names_that_hypernetwork(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["train", "hypernet.separate=true", f"out={tmp_path}"])
    assert re.search(r"no key hypernet\.separate\. It belongs to hypernet=memory\.", capsys.readouterr().err)
