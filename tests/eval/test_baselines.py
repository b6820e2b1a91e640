import json

import numpy as np
import pytest
import torch

from ctx_to_lora.cli.main import main
from ctx_to_lora.data import QA, Document, prepend_context
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.eval.conditions import BaselineAdapters, Conditions
from ctx_to_lora.eval.likelihood import compute_answer_losses, replace_answer_space
from ctx_to_lora.eval.ridge import _fit_lora, fit_probes
from ctx_to_lora.eval.sampling import SampledDocument

LONG_TEXT = "The mill is old. " + "The river runs north. " * 900 + "The museum has maps."
QAS = (QA("Where?", ("north",)),)


def get_input(model, condition, **options):
    document = SampledDocument(0, "", LONG_TEXT, QAS)
    conditions = Conditions(model, [document], [], EvalConfig(**options), BaselineAdapters(None, None))
    return next(getattr(conditions, condition)(0))


@pytest.mark.parametrize("truncation", ["end", "middle"])
def test_a_long_document_loses_the_chosen_part(model, truncation):
    prompt = get_input(model, "in_context", truncation=truncation).prompt[0]["content"]
    assert prompt.startswith("The mill is old.")
    assert prompt.endswith("The museum has maps.\n\nWhere?") == (truncation == "middle")
    assert 1950 < len(model.chat.encode_prompts([prompt])[0]) <= 2048 - 32


def test_the_truncated_document_has_a_cache_of_the_size_of_its_adapter(model):
    adapter_bytes = sum(a.nbytes + b.nbytes for a, b in model.internalize(LONG_TEXT).weights.values())
    bytes_per_token = 4 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head width, float32
    item = get_input(model, "truncated")
    assert model.count_tokens(item.prompt[0]["content"].removesuffix("\n\nWhere?")) == adapter_bytes // bytes_per_token
    assert item.document_bytes == get_input(model, "adapter").document_bytes == adapter_bytes


@pytest.mark.parametrize("row_count", [5, 20])
def test_both_forms_of_the_ridge_solve_equal_augmented_least_squares(row_count):
    inputs, targets = torch.randn(row_count, 11, generator=torch.Generator().manual_seed(0)).split([8, 3], 1)
    damping = (0.3 * inputs.square().sum(1).mean()).sqrt() * torch.eye(8)
    expected = torch.linalg.lstsq(torch.cat([inputs, damping]), torch.cat([targets, torch.zeros(8, 3)])).solution
    lora = _fit_lora(inputs, targets, 0.3)
    torch.testing.assert_close(lora.a[0] @ lora.b[0], expected)


def test_the_ridge_adapter_reproduces_the_in_context_loss_on_its_probes(model):
    text = "The river runs north, past the old mill."
    qas = [("Where does it run?", "to the north"), ("What is old?", "the mill"), ("Is it long?", "It is long.")]
    adapter = fit_probes(model, [(text, qas)], 1e-6)
    prompts, responses = zip(*qas, strict=True)
    chat = replace_answer_space(model.chat, False)
    expected = compute_answer_losses(
        model, [prepend_context(text, prompt) for prompt in prompts], responses, [None] * 3, chat
    )
    unpatched, patched = (
        compute_answer_losses(model, prompts, responses, [each] * 3, chat) for each in (None, adapter)
    )
    tolerance = 0.01 if model.base.config.model_type == "llama" else 0.5  # Gemma-2's output norm is inverted inexactly
    assert np.linalg.norm(patched - expected) < tolerance * np.linalg.norm(unpatched - expected)


def test_one_table_holds_each_baseline_with_its_bytes_and_seconds(model, monkeypatch):
    monkeypatch.setattr("ctx_to_lora.eval.ridge.generate_examples", lambda model, text: [(text, [])])
    config = EvalConfig(["adapter", "truncated", "ridge"], max_new_tokens=1)
    evaluation = evaluate(model, [Document("The river runs north.", QAS)], config)
    assert evaluation.costs["ridge"]["document_bytes"] == 4 * (128 + 64) * 64 * 4
    assert evaluation.costs["truncated"]["document_bytes"] == 1024 * model.count_tokens("The river runs north.")
    header, _, *rows = evaluation.summarize_details().split("\n\n")[-1].splitlines()
    assert "MB per document" in header and "Seconds to internalize" in header and len(rows) == 3


def test_the_doc_to_lora_protocol_is_one_option(model, checkpoint_directory, tmp_path):
    row = {
        "id": "q1",
        "background": "Rivers run north.",
        "situation": "Ana rows.",
        "question": "Where?",
        "answer": "north",
    }
    (tmp_path / "ropes.jsonl").write_text(json.dumps(row))
    options = ["eval=doc_to_lora", "eval.max_new_tokens=4", "eval.conditions=[adapter]", "eval.peak_memory=false"]
    main(
        [
            "eval",
            f"checkpoint={checkpoint_directory}",
            f"data.eval={tmp_path}/ropes.jsonl",
            f"out={tmp_path}/out",
            *options,
        ]
    )
    record = json.loads((tmp_path / "out/eval.jsonl").read_text())
    instruction = "Answer the following question. Output only the answer and do not output any other words."
    adapter = model.internalize("Rivers run north.\nAna rows.")
    assert record["answers"]["adapter"] == model.generate(
        f"{instruction}\n\nQuestion: Where?", adapter, max_new_tokens=4
    )
    assert record["id"] == "q1" and "drop_f1" in record["scores"]["adapter"]


def test_the_command_writes_the_length_curve(checkpoint_directory, tmp_path):
    rows = [
        {"title": "AB"[index // 2], "context": f"Room {index}.", "question": "Where?", "answer": "x"}
        for index in range(4)
    ]
    (tmp_path / "qa.json").write_text(json.dumps(rows))
    options = ["eval.paragraphs=[1,all]", "eval.max_new_tokens=1", "eval.loss=false", "eval.peak_memory=false"]
    main(
        ["eval", f"checkpoint={checkpoint_directory}", f"data.eval={tmp_path}/qa.json", f"out={tmp_path}/out", *options]
    )
    curve = json.loads((tmp_path / "out/result.json").read_text())["curve"]
    assert [(point["paragraphs"], point["documents"]) for point in curve] == [(1, 4), ("all", 2)]
    assert {"tokens", "f1", "f1_interval", "retrieved_adapter", "in_context"} <= curve[1].keys()
    assert len((tmp_path / "out/eval.jsonl").read_text().splitlines()) == 8
