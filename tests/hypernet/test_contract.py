"""What every hypernetwork must do. To check another, add its config to `CONFIGS`."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import PeftModel

from ctx_to_lora import ContextModel
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig, PerceiverConfig
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.model.adapter import stack_adapters
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Routing
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective
from ctx_to_lora.train.pointer_objective import PointerObjective
from ctx_to_lora.train.regularization import UnrelatedRegularizer
from tests.hypernet.documented import load_mean_hypernet
from tests.hypernet.pointer.models import POINTER, create_pointer_model
from tests.tiny_models import SEARCHING, build_context_model, build_fact_packs, load_stock_model
from tests.tiny_tokenizers import TEXT

PERCEIVER = PerceiverConfig(rank=4, width=16, blocks=2, heads=4, key_value_heads=2, head_width=8)
CONFIGS = {
    "memory": MemoryConfig(rank=16, layers=[1, 3], mixer_width=32, gain=1.0),
    "memory with search": SEARCHING,
    "pointer": POINTER,
    "perceiver": PERCEIVER,
    "perceiver, early exit": replace(PERCEIVER, features="early_exit", layers=[1, 2], modules=["k_proj", "up_proj"]),
    "the docs' example": load_mean_hypernet().Config(rank=4, layers=[1, 3]),
}
TEXTS = [TEXT, "The code is 4417.", TEXT[300:]]


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, gemma):
    if request.param == "pointer":
        return create_pointer_model(gemma)
    return build_context_model(gemma, replace(CONFIGS[request.param], max_chunk_tokens=48))


def summarize_texts(model, texts):
    """Each document's summaries, from one batch."""
    documents = model.context_chat.encode_documents(texts, 48)
    chunks = Chunks([ids for document in documents for ids in document], model.context_chat.header_length)
    summaries = model.hypernet.summarize(model.hypernet.encode(chunks.ids), chunks)
    return summaries.split([len(document) for document in documents])


def compute_updates(loras, document=0):
    return {name: torch.matmul(*lora.take([document]))[0].T for name, lora in loras.items()}


def compute_adapter_updates(adapter):
    return {name: b @ a for name, (a, b) in adapter.weights.items()}


def compute_distance(actual, reference):
    assert actual.keys() == reference.keys()
    return max(((actual[name] - reference[name]).norm() / reference[name].norm()).item() for name in actual)


def build_objective(model, dtype="float32"):
    base = Base.load(ModelConfig(model.base.identity.name, "cpu", dtype))
    hypernet = checkpoint.build(model.hypernet.config, base)
    hypernet.load_state_dict(model.hypernet.state_dict())
    config = TrainConfig(cache_gb=0, epochs=8, lr=1e-2, warmup_steps=1)
    if hypernet.config.kind == "pointer":  # some of its parameters learn only in training mode, from unrelated prompts
        return PointerObjective(hypernet, config, model.chat, UnrelatedRegularizer([["Why?"]], base, model.chat, 1, 2))
    return HypernetObjective(hypernet, config).eval()


def test_each_target_gets_a_lora_of_its_shape(model):
    loras = model.hypernet(summarize_texts(model, TEXTS))
    assert sorted(loras) == sorted(model.hypernet.targets)
    for name, (a, b) in loras.items():
        output_directory, inputs = model.base.linears[name].weight.shape
        assert {len(a), len(b)} <= {1, 3} and a.shape[1] == inputs and b.shape[1:] == (a.shape[2], output_directory)
    penalty = model.hypernet.penalty(loras)
    assert penalty is None or penalty.shape == (3,)


def test_a_document_gets_the_same_in_a_batch_alone_and_from_internalize(model):
    together = model.hypernet(summarize_texts(model, TEXTS))
    for index, adapter in enumerate(model.internalize(TEXTS)):
        alone = model.hypernet(summarize_texts(model, [TEXTS[index]]))
        assert compute_distance(compute_updates(together, index), compute_updates(alone)) < 1e-4
        assert compute_distance(compute_adapter_updates(adapter), compute_updates(alone)) < 1e-4
        if (penalty := model.hypernet.penalty(alone)) is not None:
            torch.testing.assert_close(model.hypernet.penalty(together)[index], penalty[0])


def test_padding_a_large_batch_changes_nothing(model, monkeypatch):
    sizes = []
    encode = model.hypernet.encode
    plain = compute_updates(model.hypernet(summarize_texts(model, [TEXT])))
    monkeypatch.setattr("ctx_to_lora.model.batching.READ_STEP", 7)
    monkeypatch.setattr(model.hypernet, "encode", lambda ids: sizes.append(sum(map(len, ids))) or encode(ids))
    assert compute_distance(compute_adapter_updates(model.internalize(TEXT)), plain) < 1e-4
    assert sizes[0] % 7 == 0 and sizes[0] > sum(map(len, model.split_chunks([TEXT])[0]))


def test_every_chunk_counts_and_merging_changes_nothing(model):
    [summaries] = summarize_texts(model, TEXTS[:1])
    whole = compute_updates(model.hypernet([summaries]))
    assert len(summaries) >= 3
    merged = torch.cat([model.hypernet.merge(summaries[:2]), summaries[2:]])
    assert compute_distance(compute_updates(model.hypernet([merged])), whole) < 1e-4
    for index in range(len(summaries)):
        others = torch.cat([summaries[:index], summaries[index + 1 :]])
        assert compute_distance(compute_updates(model.hypernet([others])), whole) > 1e-3


def test_documents_get_adapters_of_their_own(model):
    one, other = map(compute_adapter_updates, model.internalize(["The code is 4417.", "People love old maps."]))
    assert compute_distance(one, other) > 1e-3


def test_training_lowers_the_loss_and_leaves_the_base_and_the_features_alone(model):
    objective = build_objective(model)
    packs = build_fact_packs(model.chat, documents=2)
    hypernet = objective.hypernet
    [ids] = model.chat.encode_documents(TEXTS[:1], 48)
    before = copy.deepcopy((hypernet.base.model.state_dict(), hypernet.encode(ids))), hypernet.encoding
    loss = objective(packs[0]).total
    loss.backward()
    assert [name for name, weight in hypernet.named_parameters() if weight.grad is None or not weight.grad.any()] == []
    fit(objective, lambda epoch, width: packs)
    assert objective(packs[0]).total < 0.97 * loss
    torch.testing.assert_close((hypernet.base.model.state_dict(), hypernet.encode(ids)), before[0], rtol=0, atol=0)
    assert hypernet.encoding == before[1] and not hypernet.encode(ids).requires_grad


def test_a_bfloat16_base_gives_nearly_the_same_loss(model):
    pack = build_fact_packs(model.chat, documents=2)[0]
    half = build_objective(model, "bfloat16")
    loss = half(pack).total
    loss.backward()
    assert loss.item() == pytest.approx(build_objective(model)(pack).total.item(), rel=0.03)
    assert all(weight.dtype == torch.float32 and weight.grad.isfinite().all() for weight in half.parameters())


def test_a_reopened_checkpoint_makes_the_same_adapters(model, tmp_path):
    model.save_pretrained(tmp_path)
    reopened = ContextModel.from_pretrained(tmp_path, device="cpu")
    assert type(reopened.hypernet) is type(model.hypernet)
    assert (
        compute_distance(
            compute_adapter_updates(reopened.internalize(TEXTS[0])),
            compute_adapter_updates(model.internalize(TEXTS[0])),
        )
        < 1e-5
    )


def test_stock_peft_gives_the_same_logits(model, gemma, tmp_path):
    adapter = model.internalize(TEXTS[0])
    base = model.base
    ids = torch.arange(10, 30)
    adapter.save_pretrained(tmp_path)
    actual = base.compute_logits(
        base.run(
            *base.prepare_inputs(Layout.from_groups([[ids.numpy()]])), Routing(stack_adapters([adapter], base), [20])
        )
    )
    reference = PeftModel.from_pretrained(load_stock_model(gemma), tmp_path)(ids[None]).logits
    torch.testing.assert_close(actual, reference, atol=1e-3, rtol=0)
    assert (reference - load_stock_model(gemma)(ids[None]).logits).abs().max() > 0.01
