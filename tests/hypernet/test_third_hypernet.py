"""A researcher's own hypernetwork, by the steps in docs/hypernetworks.md."""

import shlex
import sys
from dataclasses import dataclass

import pytest

from ctx_to_lora import ContextModel
from ctx_to_lora.cli.main import main
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import read_json
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.hypernet.contract import Hypernet
from ctx_to_lora.hypernet.perceiver.network import PerceiverHypernet
from tests.hypernet.documented import extract_code_block
from tests.tiny_models import load_base


@pytest.fixture
def forget(monkeypatch):
    """Reset the process's state as if the example had never been imported."""
    monkeypatch.setattr(Hypernet, "kinds", dict(Hypernet.kinds))
    monkeypatch.setitem(sys.modules, "mean_hypernet", None)

    def unregister_hypernet():
        Hypernet.kinds.pop("mean", None)
        sys.modules.pop("mean_hypernet")

    return unregister_hypernet


def test_one_class_and_one_file_train_and_reopen(llama, tmp_path, monkeypatch, capsys, forget):
    (tmp_path / "my_configs/hypernet").mkdir(parents=True)
    (tmp_path / "my_configs/hypernet/mean.yaml").write_text(extract_code_block("yaml"))
    (tmp_path / "mean_hypernet.py").write_text(extract_code_block("python"))
    (tmp_path / "notes.md").write_text("The board approved the budget.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exports, train, ask = (shlex.split(line)[1:] for line in extract_code_block("sh").splitlines())

    forget()
    tiny = ["data.train_split='train[:8]'", "data.eval=null", "train.max_steps=2", "model.device=cpu"]
    main([*train, f"model.name={llama}", *tiny])
    stored = read_json(tmp_path / "runs/mean/checkpoint/checkpoint.json")
    assert (stored["kind"], stored["hypernet"]["rank"]) == ("mean", 4)

    forget()
    with pytest.raises(CtxToLoraError, match=r"kind 'mean'.*CTX_TO_LORA_HYPERNETS"):
        ContextModel.from_pretrained("runs/mean")
    assert "mean_hypernet" not in sys.modules
    monkeypatch.setenv("CTX_TO_LORA_HYPERNETS", "misspelt")
    with pytest.raises(CtxToLoraError, match="Cannot import misspelt"):
        ContextModel.from_pretrained("runs/mean")

    for export in exports:
        monkeypatch.setenv(*export.split("="))
    capsys.readouterr()
    main([*ask, "--max-new-tokens=4", "--device=cpu"])
    printed = capsys.readouterr().out
    model = ContextModel.from_pretrained("runs/mean", device="cpu")
    adapter = model.internalize("The board approved the budget.")
    assert printed == model.generate("Who approved the budget?", adapter, max_new_tokens=4) + "\n"


def test_a_subclass_is_never_loaded_as_its_parent(llama, tmp_path):
    with pytest.raises(CtxToLoraError, match="needs a `kind` of its own"):

        class SameKind(PerceiverHypernet):
            @dataclass
            class Config(PerceiverConfig):
                extra: int = 1

            config_class = Config

    class Edited(PerceiverHypernet):
        pass

    assert Hypernet.kinds["perceiver"] is PerceiverHypernet
    with pytest.raises(CtxToLoraError, match="loaded as a plain perceiver"):
        checkpoint.save_checkpoint(Edited(PerceiverConfig(width=8, blocks=1), load_base(llama)), tmp_path, {})
