import json
import shutil

import pytest

from ctx_to_lora import ContextModel, CtxToLoraError
from ctx_to_lora.cli.main import main
from ctx_to_lora.hypernet.capacity import Capacity

CURVE = [{"tokens": 10, "f1": 60}, {"tokens": 1000, "f1": 20}]


@pytest.mark.parametrize(
    ("token_count", "expected"),
    [(100, "about 40 at that length"), (5, "60 at 10 tokens, the shortest"), (5000, "20 at 1,000 tokens, the longest")],
)
def test_f1_is_interpolated_and_never_extrapolated(token_count, expected):
    assert expected in Capacity.from_json({"f1_by_length": CURVE[::-1]}, "file").describe_f1(token_count)
    assert Capacity().describe_f1(token_count) is None


@pytest.mark.parametrize(
    "stored",
    [
        {"passage_tokens": "300"},
        {"f1_by_length": 5},
        {"f1_by_length": [{"tokens": 0, "f1": 5}]},
        {"f1_by_length": [{}]},
    ],
)
def test_a_bad_field_is_named(stored):
    with pytest.raises(CtxToLoraError, match=f"{next(iter(stored))} in checkpoint.json"):
        Capacity.from_json(stored, "checkpoint.json")


def test_the_recorded_fields_are_used_and_saved_again(checkpoint_directory, tmp_path, capsys):
    path = shutil.copytree(checkpoint_directory, tmp_path / "checkpoint") / "checkpoint.json"
    fields = {"passage_tokens": 40, "f1_by_length": CURVE}
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    model = ContextModel.from_pretrained(path.parent, device="cpu")
    text = "The river runs through green fields. " * 20
    assert model.build_index(text).passage_tokens == 40
    model.save_pretrained(tmp_path / "copy")
    assert fields.items() <= json.loads((tmp_path / "copy" / "checkpoint.json").read_text()).items()

    (tmp_path / "notes.txt").write_text(text)
    main(["internalize", str(tmp_path / "notes.txt"), "--checkpoint", str(path.parent), "--out", str(tmp_path / "out")])
    assert model.capacity.describe_f1(model.count_tokens(text.strip())) in capsys.readouterr().out
