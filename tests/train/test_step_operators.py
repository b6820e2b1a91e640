"""A step of `fit` on the meta device, where reading any value raises: no synchronization, and no per-document cost."""

import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ctx_to_lora.data import QA, DataConfig, Document, PackingConfig, prepare
from ctx_to_lora.hypernet.memory.chunk_batches import MIN_LENGTH_RATIO
from ctx_to_lora.model.attention import PortableAttention
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective
from ctx_to_lora.train.pointer_objective import PointerObjective
from ctx_to_lora.train.regularization import UnrelatedRegularizer
from tests.hypernet.pointer.models import create_pointer_model
from tests.tiny_models import SEARCHING, build_context_model, write_documents

CONFIG = TrainConfig(optimizer="muon", join_share=0.25, cache_gb=0)
QAS = (QA("What is the code?", ("4417",)), QA("Who?", ("Nobody.",)))


class OperatorCounter(TorchDispatchMode):
    """Views launch no kernel, so they are not counted."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


class SingleKernelAttention(PortableAttention):
    """Has the shapes of attention and a fixed number of operators, as a GPU's kernel does."""

    def __call__(self, q, k, v, settings):
        return (q + (k + v).mean(1, keepdim=True)).transpose(1, 2)


def create_meta_objective(kind, directory, monkeypatch):
    """A calibrated objective with unrelated prompts, on the code paths that a GPU takes."""
    model = create_pointer_model(directory) if kind == "pointer" else build_context_model(directory, SEARCHING)
    base = model.base
    unrelated = UnrelatedRegularizer([["Name a river.", "Is it old?"]], base, model.chat, 2, 3)
    if kind == "pointer":
        objective = PointerObjective(model.hypernet, CONFIG, model.chat, unrelated)
    else:
        objective = HypernetObjective(model.hypernet, CONFIG, unrelated=unrelated)
    unrelated.batches = [
        batch._replace(teacher=batch.teacher._make(x.to("meta") for x in batch.teacher)) for batch in unrelated.batches
    ]
    base.model.to("meta", torch.bfloat16)
    base.device = torch.device("meta")
    base.dtype = torch.bfloat16
    base.select_attention_backend = lambda backward: SingleKernelAttention
    objective.start = lambda packs: None
    # Autocast and fused AdamW refuse the meta device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: PromotingMode())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr("ctx_to_lora.model.lora.GROUPED_MM_DEVICE_TYPES", ("meta",))
    monkeypatch.setitem(MIN_LENGTH_RATIO, "cpu", MIN_LENGTH_RATIO["cuda"])
    monkeypatch.setattr("ctx_to_lora.model.loss.HEAD_TOKENS", {"cpu": 2048})
    return objective.to("meta"), model.chat


class PromotingMode(torch.overrides.TorchFunctionMode):
    """Replaces autocast: it converts bfloat16 arguments to float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [x.float() if torch.is_tensor(x) and x.dtype == torch.bfloat16 else x for x in args]
        return function(*args, **kwargs or {})


def count_step_operators(objective, pack):
    stepped = []
    hook = register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(type(optimizer).__name__))
    with hook, OperatorCounter() as counter, pytest.raises((RuntimeError, NotImplementedError), match="meta") as error:
        fit(objective, lambda *_: [pack])
    assert stepped == ["AdamW", "Muon"], error.getrepr(style="short")  # the first read is that of the metrics
    return counter.count


@pytest.mark.parametrize("kind", ["pointer", "memory"])
def test_a_step_reads_nothing_before_the_update_and_has_no_operators_per_document(kind, gemma, tmp_path, monkeypatch):
    objective, chat = create_meta_objective(kind, gemma, monkeypatch)
    counts = []
    for document_count in (5, 48):
        texts = (f"The code is 4417 in room {index}." + " It is old." * (index % 7) for index in range(document_count))
        path = write_documents(tmp_path / f"{document_count}.jsonl", [Document(text, QAS) for text in texts])
        [pack] = prepare(DataConfig(train=path), chat).packs(PackingConfig(8192, 8192))
        counts.append(count_step_operators(objective, pack))
    assert 1000 < counts[1] <= 1.15 * counts[0]
