"""A pack's loss and gradients against each QA run alone through the stock model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ctx_to_lora.data import IGNORE, ChatFormat, prepend_context
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.objective import HypernetObjective, extract_chunks
from ctx_to_lora.train.teacher import LiveTeacher
from tests.tiny_models import SEARCHING, build_context_model, build_fact_packs, load_stock_model


@pytest.fixture(scope="module", params=[None, SEARCHING], ids=["recall", "search"])
def model(base_directory, request):
    return build_context_model(base_directory, request.param)


@pytest.fixture(scope="module")
def pack(model):
    pack = build_fact_packs(model.chat, documents=3, budget=2048)[0]
    assert pack.qa_document.max() == 2
    return pack


def iterate_sequences(pack):
    ids, labels = (
        torch.tensor(stream).split(np.diff(pack.cu_seqlens).tolist()) for stream in (pack.input_ids, pack.labels)
    )
    return zip(ids, labels, pack.qa_document, strict=True)


def compute_stock_loras(stock, hypernet, chunk, header_length):
    seen = {}
    hooks = [
        stock.get_submodule(name).register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
        for name in hypernet.captured_modules
    ]
    states = stock(torch.tensor(chunk)[None], output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    keyed = [
        seen[name][name.endswith("v_proj")] for name in hypernet.captured_modules
    ]  # its output, or down_proj's input
    outputs = [torch.rms_norm(states[layer + 1], [64]).clamp(-4, 4) for layer in hypernet.config.feature_layers]
    return hypernet([hypernet.summarize(torch.cat(keyed + outputs, -1)[0], Chunks([chunk], header_length))])


def compute_unpacked_losses(directory, hypernet, pack):
    """Each QA's logits where it has labels, and its summed loss."""
    stock = load_stock_model(directory).requires_grad_(False)
    chunks = extract_chunks(pack)
    for ids, labels, document in iterate_sequences(pack):
        loras = compute_stock_loras(stock, hypernet, chunks.ids[document], chunks.header_length)
        hooks = [
            stock.get_submodule(name).register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a[0] @ b[0])
            for name, (a, b) in loras.items()
        ]
        output = stock(ids[None], labels=labels[None], num_items_in_batch=1)
        for hook in hooks:
            hook.remove()
        yield output.logits[0, :-1][labels[1:] != IGNORE], output.loss


def compute_gradient(hypernet, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(hypernet.parameters()))])


@pytest.fixture(scope="module")
def expected(base_directory, model, pack):
    logits, losses = zip(*compute_unpacked_losses(base_directory, model.hypernet, pack), strict=True)
    return torch.cat(logits), torch.stack(losses), compute_gradient(model.hypernet, sum(losses))


@pytest.mark.parametrize("options", [{"cache_gb": 0}, {"cache_gb": 0, "recompute": True}, {}])
def test_a_pack_gives_the_logits_and_gradients_of_its_qas_alone(model, pack, expected, options):
    logits, losses, expected_gradient = expected
    objective = HypernetObjective(model.hypernet, TrainConfig(**options))
    hidden = objective.compute_hidden_states(LabeledBatch.from_pack(pack), objective.compute_loras(pack))
    torch.testing.assert_close(model.base.compute_logits(hidden), logits, atol=2e-3, rtol=1e-3)
    loss = objective(pack)  # with a cache, this one reads it
    torch.testing.assert_close(loss.total, losses.sum(), atol=0, rtol=1e-5)
    assert loss.weight == len(logits)
    assert (compute_gradient(model.hypernet, loss.total) - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_documents_can_be_weighted_equally(model, pack, expected):
    counts = [int((labels != IGNORE).sum()) for _, labels, _ in iterate_sequences(pack)]
    means = np.bincount(pack.qa_document, expected[1].detach()) / np.bincount(pack.qa_document, counts)
    loss = HypernetObjective(model.hypernet, TrainConfig(cache_gb=0, average="document"))(pack)
    assert loss.total.item() / loss.weight == pytest.approx(means.mean(), rel=1e-4)


def test_cached_work_is_not_done_again(model, pack):
    objective = HypernetObjective(model.hypernet, TrainConfig())
    calls = []
    objective(pack)
    with model.base.decoder.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        objective(pack)
        assert not calls
        objective(replace(pack, context_ids=pack.context_ids[::-1].copy()))
        assert calls


def test_the_live_teacher_is_the_base_reading_the_document(base_directory, model):
    chat = ChatFormat.from_pretrained(base_directory, answer_space=False)
    pack = build_fact_packs(chat, documents=2, budget=2048, answer_space=False)[0]
    teacher = LiveTeacher(model.base, chat)
    stock = load_stock_model(base_directory)
    expected = []
    documents = extract_chunks(pack)
    for (ids, labels, document), (student, *_) in zip(
        iterate_sequences(teacher.prepend_documents(pack)), iterate_sequences(pack), strict=True
    ):
        text = chat.detokenize(documents.ids[document][documents.header_length :])
        opening = chat.detokenize(student[: teacher.question_start])
        rest = chat.detokenize(student[teacher.question_start :])
        assert opening.endswith("user\n")
        assert chat.detokenize(ids) == opening + prepend_context(text, rest)
        expected.append(stock(ids[None]).logits[0, :-1][labels[1:] != IGNORE].log_softmax(-1))
    ids, logprobs = teacher(pack)
    torch.testing.assert_close(logprobs, torch.cat(expected).gather(1, ids), atol=1e-3, rtol=0)
    assert ids[:, 0].tolist() == torch.cat(expected).argmax(1).tolist()
