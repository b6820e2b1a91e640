"""The pointer's loss: it scores what the adapter does."""

import re

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from ctx_to_lora import ContextModel, CtxToLoraError
from ctx_to_lora.cli.validation_packs import pack_document
from ctx_to_lora.data import ChatFormat, DataConfig, PackingConfig, prepare
from ctx_to_lora.eval import EvalConfig, evaluate
from ctx_to_lora.export import export
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.base import MODEL_TYPES
from ctx_to_lora.model.lora import Routing
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective, extract_chunks
from ctx_to_lora.train.pointer_objective import IMPOSSIBLE
from ctx_to_lora.train.pointer_targets import PointerTargets
from ctx_to_lora.train.regularization import UnrelatedRegularizer
from tests.export.cases import needs_llama_cpp, post_json, serve_model
from tests.hypernet.pointer.models import POINTER, create_objective, create_pointer_model
from tests.model.test_families import SUBJECTS, create_fact_sheets
from tests.tiny_models import build_fact_packs, load_base, load_stock_model, save_model, write_documents
from tests.tiny_tokenizers import TEXT


def train_pointer(model_type, directory):
    """A pointer trained on a random base, and documents whose values it has never seen."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.15}
    shape |= {"final_logit_softcapping": 30.0} if model_type == "gemma2" else {}
    base_directory = save_model(directory / "base", model_type, **shape)
    if model_type.startswith("gemma"):
        # This norm bounds what the slots add. At a width of 128 they need more than its share of the residual stream.
        weights = load_file(base_directory / "model.safetensors")
        weights["model.layers.3.post_feedforward_layernorm.weight"] += 6
        save_file(weights, base_directory / "model.safetensors", {"format": "pt"})
    chat = ChatFormat.from_pretrained(base_directory)
    words = sorted(set(re.findall(r"\b[a-z]{4,}\b", TEXT)) - {*SUBJECTS, "user", "model"})
    words = [word for word in words if len(chat.encoder.encode([" " + word]).values) == 1]
    path = write_documents(directory / "train.jsonl", create_fact_sheets(words[::3] + words[1::3], 300))
    corpus = prepare(DataConfig(train=path), chat)
    torch.manual_seed(0)
    model = ContextModel(checkpoint.build(POINTER, load_base(base_directory)), chat)
    fit(create_objective(model, lr=5e-3), lambda epoch, width: corpus.packs(PackingConfig(300, 300), epoch=epoch))
    return model, list(create_fact_sheets(words[2::3], 10))


@pytest.fixture(scope="module", params=["gemma2", "llama"])
def trained(request, tmp_path_factory):
    return train_pointer(request.param, tmp_path_factory.mktemp(request.param))


def assert_recalls(model, documents):
    config = EvalConfig(max_new_tokens=4, conditions=["adapter", "other_adapter"], loss=False)
    scores = evaluate(model, documents, config).scores()
    assert scores["adapter"]["exact_match"] >= 70
    assert scores["other_adapter"]["exact_match"] <= 15


def test_it_learns_to_recall_unseen_documents(trained):
    assert_recalls(*trained)


@pytest.mark.parametrize("model_type", sorted(set(MODEL_TYPES) - {"gemma2", "llama"}))
def test_it_learns_on_the_other_model_families(model_type, tmp_path):
    assert_recalls(*train_pointer(model_type, tmp_path))


def test_a_checkpoint_rounded_to_float16_recalls_on_a_bfloat16_base(trained, tmp_path):
    model, documents = trained
    sizes = {}
    for dtype in ("float32", "float16"):
        model.save_pretrained(tmp_path, overwrite=True, dtype=dtype)
        sizes[dtype] = (tmp_path / checkpoint.WEIGHTS).stat().st_size
    assert sizes["float16"] < 0.7 * sizes["float32"]
    assert_recalls(ContextModel.from_pretrained(tmp_path, device="cpu", dtype="bfloat16"), documents)


@torch.no_grad()
def test_the_adapters_gates_and_greedy_tokens_follow_the_objectives_logits(trained):
    model, (document, *_) = trained
    base = model.base
    hypernet = model.hypernet
    slot_layer = hypernet.slot_layer
    objective = create_objective(model).eval()
    pack = pack_document(model, document)
    targets = PointerTargets.from_pack(pack, model.chat, hypernet.constant_ids.tolist())
    answers = targets.answers
    chunks = extract_chunks(pack)
    candidates = hypernet.compute_candidates(hypernet.encode(chunks.ids), chunks)
    view = objective.build_view(candidates, pack.chunk_document, targets.position_documents, np.eye(1, dtype=bool))
    queries, _ = objective.compute_queries(answers, hypernet.steering())
    logits = objective.compute_logits(queries, view, torch.tensor(answers.document))

    gates = []
    routing = Routing(stack_adapters([model.internalize(document.context)], base), answers.layout.group_lengths)
    with base.linears[slot_layer.targets[0]].register_forward_hook(lambda _, inputs, output: gates.append(output)):
        hidden = base.run(*base.prepare_inputs(answers.layout), routing)[0, answers.rows]
    slot_gates = gates[0][0, answers.rows][:, slot_layer.neuron_order[: POINTER.slots]]
    slot_logits = LOGIT_OFFSET * (1 - slot_gates / slot_layer.gate_at_zero)
    is_used = logits[0] > IMPOSSIBLE
    constant_count = len(hypernet.constant_ids)
    by_priority = candidates.priorities.flatten()[is_used[constant_count:]].argsort(descending=True, stable=True)
    expected = logits[:, constant_count:][:, is_used[constant_count:]][:, by_priority]
    torch.testing.assert_close(slot_logits[:, constant_count:][:, : len(by_priority)], expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(slot_logits[:, 0], logits[:, 0], atol=5e-3, rtol=0)
    column_ids = torch.cat([hypernet.constant_ids, candidates.ids.flatten()])
    assert base.compute_logits(hidden).argmax(1).tolist() == column_ids[logits.argmax(1)].tolist()


def list_greedy_cases(model, document):
    """The document's adapter, and the ids of each prompt and of the adapter's answer to it."""
    adapter = model.internalize(document.context)
    questions = [qa.question for qa in document.qas]
    answers = model.generate(questions, adapter, max_new_tokens=4)
    assert answers != model.generate(questions, max_new_tokens=4)
    return adapter, list(zip(map(list, model.chat.encode_prompts(questions)), answers, strict=True))


def decode_answer(chat, ids):
    return chat.decode([token_id for token_id in ids if token_id not in chat.stop_ids])


def test_stock_peft_and_a_merged_model_give_the_same_answers(trained, tmp_path):
    model, (document, *_) = trained
    adapter, cases = list_greedy_cases(model, document)
    adapter.save_pretrained(tmp_path / "adapter", dtype="float16")
    export(tmp_path / "adapter", tmp_path / "merged", to="merged", quant="bf16")
    with_peft = PeftModel.from_pretrained(load_stock_model(model.base.identity.name), tmp_path / "adapter")
    for stock in (with_peft, load_stock_model(tmp_path / "merged").bfloat16()):
        for prompt_ids, expected in cases:
            ids = stock.generate(torch.tensor([prompt_ids]), max_new_tokens=4, eos_token_id=list(model.chat.stop_ids))
            assert decode_answer(model.chat, ids[0, len(prompt_ids) :].tolist()) == expected


def test_a_quantized_export_keeps_the_adapted_tensors_in_float32(trained, tmp_path):
    model, (document, *_) = trained
    exported = export(model.internalize(document.context), tmp_path / "model.gguf", to="gguf", quant="q4_0")
    assert exported.adapted == {"f32": len(model.hypernet.targets)}


@needs_llama_cpp
def test_llama_cpp_gives_the_same_answers(trained, tmp_path):
    model, (document, *_) = trained
    adapter, cases = list_greedy_cases(model, document)
    for form in ("gguf", "gguf-base", "gguf-adapter"):
        export(adapter, tmp_path / f"{form}.gguf", to=form)
    for name, options in (("gguf", {}), ("gguf-base", {"lora": tmp_path / "gguf-adapter.gguf"})):
        with serve_model(tmp_path / f"{name}.gguf", **options) as url:
            for prompt_ids, expected in cases:
                body = {"prompt": list(map(int, prompt_ids)), "n_predict": 4, "temperature": 0, "return_tokens": True}
                assert decode_answer(model.chat, post_json(url, "/completion", **body)["tokens"]) == expected


def create_regularized_objective(model, **options):
    objective = create_objective(model, **options)
    objective.unrelated = UnrelatedRegularizer([["Name a river.", "Is it old?"]], model.base, model.chat, 2, 3)
    return objective


def test_recomputing_layers_gives_the_same_gradient_to_every_parameter(gemma):
    model = create_pointer_model(gemma)
    pack = build_fact_packs(model.chat, documents=2)[0]
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        loss = create_regularized_objective(model, recompute=recompute)(pack).total
        gradients.append(torch.autograd.grad(loss, list(model.hypernet.parameters())))
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


def test_the_other_objective_refuses_a_pointer(llama):
    with pytest.raises(CtxToLoraError, match="Use create_objective"):
        HypernetObjective(checkpoint.build(POINTER, load_base(llama)), TrainConfig())
