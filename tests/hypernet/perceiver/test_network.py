"""The Perceiver's batched path against the plain reference, and its recipe."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir

from ctx_to_lora import ContextModel
from ctx_to_lora.assets import bundled
from ctx_to_lora.cli.hydra_launcher import register_schemas, to_job
from ctx_to_lora.data import ChatFormat, DataConfig, PackingConfig, prepare
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.hypernet.contract import Chunks
from ctx_to_lora.hypernet.perceiver import doc_to_lora, resampler
from ctx_to_lora.hypernet.perceiver.network import PerceiverHypernet
from ctx_to_lora.model.base import module_name
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.objective import HypernetObjective
from tests.hypernet.perceiver import reference, synthetic
from tests.hypernet.perceiver.synthetic import Recipe
from tests.tiny_models import load_base

SMALL = {"width": 16, "blocks": 2, "heads": 4, "key_value_heads": 2, "head_width": 8}


@pytest.fixture(scope="module")
def base(gemma):
    return load_base(gemma)


def sample_chunks(lengths):
    return Chunks([np.random.default_rng(n).integers(10, 500, length) for n, length in enumerate(lengths)], 0)


@pytest.mark.parametrize(
    "recipe",
    [Recipe(self_attention=1), Recipe("early_exit", ("v_proj", "down_proj"), per_layer=False, use_bias=False)],
    ids=["per layer", "early exit"],
)
def test_a_ragged_batch_has_the_references_updates_penalty_and_gradients(base, gemma, tmp_path, monkeypatch, recipe):
    monkeypatch.setitem(resampler.SLICE_VALUES, "cpu", 256 * 50)
    reference_values = synthetic.save_checkpoint(tmp_path / "file.bin", gemma, recipe)
    hypernet = checkpoint.Checkpoint.open(tmp_path / "file.bin").load(base)
    chunks = sample_chunks([9, 40, 1, 33, 12, 3])
    counts = [2, 1, 3]
    features = hypernet.encode(chunks.ids)
    loras = hypernet(hypernet.summarize(features, chunks).split(counts))
    actual = [{name: (a[g] @ b[g]).T for name, (a, b) in loras.items()} for g in range(3)], hypernet.penalty(loras)

    for tensor in reference_values.values():
        tensor.requires_grad_()
    made = (
        reference.compute_chunk_loras(reference_values, f.unbind(1), recipe, recipe.sizes)
        for f in features.split(chunks.lengths)
    )
    documents = [[next(made) for _ in range(count)] for count in counts]
    penalty = 0.1 * torch.stack([reference.compute_l1(reference_values, each, recipe) for each in documents])
    plain = [reference.compute_updates(reference_values, each, recipe) for each in documents], penalty
    torch.testing.assert_close(actual, plain, rtol=1e-4, atol=1e-5)

    for updates, penalty in (actual, plain):
        (sum(update.sin().sum() for each in updates for update in each.values()) + 100 * penalty.sum()).backward()
    gradients = {name: torch.zeros_like(t) if t.grad is None else t.grad for name, t in reference_values.items()}
    expected = doc_to_lora._convert_state(gradients, hypernet.config)
    for name, weight in hypernet.named_parameters():
        assert (weight.grad - expected[name]).norm() < 1e-3 * expected[name].norm(), name


def test_the_main_recipe_has_doc_to_loras_size():
    register_schemas()
    with initialize_config_dir(str(bundled("configs")), version_base="1.3"):
        job = to_job(compose("job", ["experiment=doc_to_lora"]))
    assert (job.model.name, job.train.lr, job.train.packs_per_step) == ("google/gemma-2-2b-it", 4e-5, 64)
    with torch.device("meta"):
        linears = {module_name(layer, "down_proj"): torch.nn.Linear(9216, 2304) for layer in range(26)}
        config = SimpleNamespace(hidden_size=2304)
        identity = SimpleNamespace(name=job.model.name)
        hypernet = PerceiverHypernet(
            job.hypernet, SimpleNamespace(depth=26, config=config, identity=identity, linears=linears)
        )
    assert sum(weight.numel() for weight in hypernet.parameters()) == 315_237_792
    assert hypernet.alpha == pytest.approx(45.2548, abs=1e-4)
    # The synthetic files are laid out as a real one is described.
    recipe = Recipe(layers=26, hidden=2304, width=512, rank=8, latents=8, blocks=9)
    shapes = synthetic.list_shapes(recipe, {"down_proj": (9216, 2304)})
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (140, 315_237_792)


def test_initialization_matches_doc_to_lora(base):
    hypernet = checkpoint.build(PerceiverConfig(**SMALL), base)
    chunks = sample_chunks([20])
    loras = hypernet([hypernet.summarize(hypernet.encode(chunks.ids), chunks)])
    assert all(a.abs().amax(1).all() and not b.any() for a, b in loras.values())
    factor = hypernet.a["down_proj"]
    assert factor.head.std().item() == pytest.approx(0.5 / math.sqrt(16 + (128 + 64) * 8), rel=0.05)
    assert factor.bias.std().item() == pytest.approx(0.2 / math.sqrt(128 * 8), rel=0.05)


def test_it_learns_to_answer_one_question_differently_for_each_document(llama, tmp_path):
    answers = {f"The office is near the {index}.": index for index in ("river", "bridge", "museum")}
    rows = [json.dumps({"context": text, "question": "Where?", "answer": index}) for text, index in answers.items()]
    (tmp_path / "qa.jsonl").write_text("\n".join(rows))
    chat = ChatFormat.from_pretrained(llama)
    packs = prepare(DataConfig(train=str(tmp_path / "qa.jsonl")), chat).packs(PackingConfig(256, 256))
    torch.manual_seed(0)
    hypernet = checkpoint.build(PerceiverConfig(**SMALL, layers=[2, 3]), load_base(llama))
    fit(HypernetObjective(hypernet, TrainConfig(cache_gb=0, epochs=100, lr=5e-3)), lambda epoch, width: packs)
    model = ContextModel(hypernet, chat)
    assert model.generate(["Where?"] * 3, model.internalize(list(answers)), max_new_tokens=4) == list(answers.values())


@pytest.mark.parametrize("layers", [[0, 2], [1, -1]])
def test_a_layers_features_do_not_depend_on_which_others_are_adapted(base, layers):
    ids = sample_chunks([20, 5]).ids
    some, every = (checkpoint.build(PerceiverConfig(**SMALL, layers=chosen), base) for chosen in (layers, None))
    assert torch.equal(some.encode(ids), every.encode(ids)[:, layers])
    assert some.encoding != every.encoding


def test_padding_is_bounded_whatever_the_lengths():
    rng = np.random.default_rng(0)
    for lengths in [np.array([8192] + [5] * 300), *(np.exp(rng.uniform(0, 9, 200)).astype(int) for _ in range(20))]:
        groups = resampler._group_by_length(lengths)
        assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
        assert sum(len(group) * lengths[group].max() for group in groups) <= 1.3001 * lengths.sum()
        assert len(groups) <= 1 + math.log(lengths.max() / lengths.min(), 1.3)


def test_what_is_kept_for_the_backward_pass_is_linear_in_tokens(base):
    hypernet = checkpoint.build(PerceiverConfig(**SMALL), base)

    def measure_saved_bytes(lengths):
        kept = {}

        def record_tensor(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            hypernet.resampler(torch.randn(sum(lengths), 4, 64), lengths)
        return sum(storage.nbytes() for storage in kept.values())

    assert measure_saved_bytes([2048]) < 4.1 * measure_saved_bytes([512])
    assert measure_saved_bytes([1024] + [64] * 16) < 1.4 * measure_saved_bytes([2048])


def test_the_number_of_operations_does_not_grow_with_chunks_or_layers(base):
    def count_operations(layers, count):
        hypernet = checkpoint.build(PerceiverConfig(**SMALL, layers=layers), base)
        chunks = sample_chunks([12] * count)
        features = hypernet.encode(chunks.ids)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            hypernet(hypernet.summarize(features, chunks).split(1))
        return sum(event.cpu_parent is None for event in profile.events())

    assert count_operations([0, 1], 2) == count_operations(None, 20)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_cuda_gives_the_cpus_result_without_waiting_for_the_device(dtype, tolerance):
    torch.manual_seed(0)
    module = resampler.Resampler(64, 8, PerceiverConfig(width=64, blocks=2))
    lengths = [9, 40, 1, 33, 12, 3]
    features = torch.randn(sum(lengths), 4, 64)
    expected = module(features, lengths).detach()
    module = module.cuda()
    features = features.to("cuda", dtype)
    assert (module(features, lengths, compiled=True).cpu() - expected).norm() < tolerance * expected.norm()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = module(features, lengths)
        outputs.square().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (outputs.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules": ["lm_head"]}, "choose one of q_proj"),
        ({"modules": []}, "modules is empty"),
        ({"features": "late"}, "choose one of per_layer"),
        ({"exit_layer": 2}, "has no effect"),
        ({"features": "early_exit", "exit_layer": 5}, "has 4 layers"),
        ({"layers": [4]}, "layers are 0 to 3"),
        ({"heads": 6}, "multiple of key_value_heads"),
        ({"l1": -1.0}, "zero or more"),
    ],
)
def test_bad_settings_are_named(base, settings, message):
    with pytest.raises(CtxToLoraError, match=message):
        checkpoint.build(PerceiverConfig(**settings), base)
