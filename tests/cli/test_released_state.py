"""A run state from release 0.1.0 identifies its data by the fingerprint alone, and uses unrefined packs."""

import signal
from unittest import mock

import pytest

from ctx_to_lora.cli import training
from ctx_to_lora.cli.main import main
from ctx_to_lora.data import Corpus
from ctx_to_lora.tensor_files import read_tensors
from ctx_to_lora.train.tracking import Tracker


@pytest.mark.parametrize("is_released", [True, False])
def test_a_run_resumes_with_the_packer_that_it_started_with(llama, tmp_path, monkeypatch, is_released):
    output_directory = tmp_path / "run"
    command = [
        "sft",
        f"model.name={llama}",
        "model.device=cpu",
        "data.train=bundled/chats.jsonl",
        f"out={output_directory}",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(training, "_uses_refined_packs", lambda path: not is_released)
        patch.setattr(Tracker, "log", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            main(command)
    _, metadata = read_tensors(output_directory / "state.safetensors")
    assert metadata["step"] == "2" and (len(metadata["inputs"].split()[0]) == 64) == is_released

    with mock.patch.object(Corpus, "packs", autospec=True, side_effect=Corpus.packs) as packs:
        main(command)
    assert {call.kwargs["refine"] for call in packs.call_args_list if "epoch" in call.kwargs} == {not is_released}
    assert read_tensors(output_directory / "state.safetensors")[1]["step"] == "3"
