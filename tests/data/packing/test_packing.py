import random
from collections import Counter

import numpy as np
import pytest

from ctx_to_lora.data import IGNORE, DataConfig, PackingConfig, prepare
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.packing.packer import pack_items
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import generate_qa_rows, prepare_corpus, read_back, write_rows


@pytest.fixture(scope="module")
def corpus(chat, tmp_path_factory):
    return prepare_corpus(write_rows(tmp_path_factory.mktemp("data") / "qa.jsonl", generate_qa_rows(600)), chat)


def sample_skewed_sizes(count, means, budgets):
    return np.random.default_rng(0).lognormal(np.log(means), 0.55, (count, 2)).astype(np.int64).clip(1, budgets)


@pytest.mark.parametrize("seed", range(12))
def test_each_qa_is_packed_once_or_counted_and_no_limit_is_exceeded(chat, tmp_path, small_batches, seed):
    rng = random.Random(seed)
    rows = generate_qa_rows(25, seed, qas=(0, 14), words=(1, 30))
    packing = PackingConfig(rng.randint(70, 700), rng.randint(60, 400))
    limits = {"max_qas_len": rng.choice([None, 80, 200]), "max_qas_per_sample": rng.choice([None, 1, 3])}
    corpus = prepare_corpus(
        write_rows(tmp_path / "qa.parquet", rows), chat, ctx_model_max_len=rng.choice([None, 32]), **limits
    )
    plan = corpus.packs(packing, seed=seed, multiple_of=rng.randint(1, 5))

    expected = []
    for row in rows:
        context = sum(map(len, chat.encode_documents([row["context"]], corpus.data.ctx_model_max_len)[0]))
        for ids, answer in zip(chat.encode_qas(row["prompts"], row["responses"]).ids, row["responses"], strict=True):
            fits = len(ids) <= min(packing.max_input_tokens, limits["max_qas_len"] or len(ids))
            expected += [(row["context"], answer)] * (fits and context <= packing.max_context_tokens)
    assert [(context, answer) for context, _, answer in read_back(plan, chat)] == sorted(expected)
    assert len(expected) + sum(plan.skipped.values()) == sum(len(row["prompts"]) or 1 for row in rows)
    assert plan.sample_lengths.max() <= (limits["max_qas_len"] or packing.max_input_tokens)
    assert plan.samples.lengths.max() <= (limits["max_qas_per_sample"] or 14)
    for pack, sizes in zip(plan, plan.sizes.tolist(), strict=True):
        assert [len(pack.input_ids), len(pack.context_ids)] == sizes
        assert sizes[0] <= packing.max_input_tokens and sizes[1] <= packing.max_context_tokens
        assert np.flatnonzero(pack.position_ids == 0).tolist() == pack.cu_seqlens[:-1].tolist()
        assert np.flatnonzero(pack.context_position_ids == 0).tolist() == pack.context_cu_seqlens[:-1].tolist()
        assert (pack.labels[pack.cu_seqlens[:-1]] == IGNORE).all()
        assert (np.diff(pack.qa_document) >= 0).all()


@pytest.mark.parametrize(
    ("means", "budgets", "least"),
    [
        ((1600, 240), (8192, 16384), (0.995, 0)),
        ((120, 900), (8192, 4096), (0, 0.995)),
        ((1600, 240), (8192, 1230), (0.95, 0.95)),
        ((190, 140), (1024, 1024), (0.98, 0)),
    ],
)
def test_packs_are_full(means, budgets, least):
    sizes = sample_skewed_sizes(5000, means, budgets)
    packs = pack_items(sizes, budgets, np.random.default_rng(0))
    totals = np.add.reduceat(sizes[packs.values], packs.offsets[:-1])
    assert sorted(packs.values) == list(range(len(sizes)))
    assert (totals <= budgets).all() and (totals.mean(axis=0) / budgets >= least).all()


@pytest.mark.parametrize("scale", [1, 100])
def test_long_qa_lists_of_similar_size_fill_packs(scale):
    rng = np.random.default_rng(0)
    list_lengths = rng.lognormal(np.log(100), 0.6, (4000, 15)).sum(axis=1)  # 1,800 tokens on average
    sizes = (scale * np.stack([list_lengths, rng.lognormal(5.5, 0.4, 4000)], axis=1)).astype(np.int64)
    budgets = (8192 * scale, 16384 * scale)
    fills = []
    for refine in (False, True):
        packs = pack_items(sizes, budgets, np.random.default_rng(0), refine)
        totals = np.add.reduceat(sizes[packs.values], packs.offsets[:-1])
        assert sorted(packs.values) == list(range(len(sizes))) and (totals <= budgets).all()
        fills.append(totals[:, 0].mean() / budgets[0])
    assert fills[0] < 0.995 <= fills[1]


def test_unrefined_packs_are_those_of_the_first_release():
    sizes = np.stack([1500 + np.arange(300) * 37 % 600, 100 + np.arange(300) * 11 % 300], axis=1)
    packs = pack_items(sizes, (8192, 16384), np.random.default_rng(0), refine=False)
    assert hash_json(packs.values.tolist(), packs.offsets.tolist())[:16] == "99cda718accd1450"


def test_seed_and_epoch_determine_the_packs_and_another_epoch_reshuffles(corpus):
    def list_packed_pairs(**draw):
        plan = corpus.packs(PackingConfig(700, 700), **draw)
        return [(a, b) for pack in plan.members for a in pack.tolist() for b in pack.tolist() if a < b]

    first = list_packed_pairs(seed=1, epoch=0)
    assert first == list_packed_pairs(seed=1, epoch=0)
    for other in (list_packed_pairs(seed=1, epoch=1), list_packed_pairs(seed=2, epoch=0)):
        assert len(set(first) & set(other)) < 0.05 * len(first)


def test_lengths_do_not_drift_over_an_epoch(corpus):
    plan = corpus.packs(PackingConfig(700, 700))
    lengths = plan.sample_lengths[plan.members.values]
    assert abs(np.corrcoef(lengths, np.arange(len(lengths)))[0, 1]) < 0.15


@pytest.mark.parametrize("ranks", [2, 7, 16])
def test_ranks_get_equal_pack_counts_and_similar_token_counts(corpus, ranks):
    plan = corpus.packs(PackingConfig(700, 700), multiple_of=ranks)
    tokens = plan.sizes.sum(axis=1).reshape(-1, ranks).sum(axis=0)
    assert tokens.max() - tokens.min() < plan.sizes.sum(axis=1).max() < tokens.min() / 5


def test_a_documents_samples_share_a_pack_and_its_context_is_there_once(chat, tmp_path):
    corpus = prepare_corpus(write_rows(tmp_path / "qa.jsonl", generate_qa_rows(40)), chat, max_qas_per_sample=1)
    plan = corpus.packs(PackingConfig(700, 700))
    assert len(plan.samples) > 100 and sum(len(pack.chunk_document) for pack in plan) == 40


def test_nothing_that_fits_is_an_error_that_names_the_limit(corpus):
    with pytest.raises(CtxToLoraError, match=r"packing.max_input_tokens \(5\)"):
        corpus.packs(PackingConfig(5, 500))


def test_weights_set_each_sources_fraction_of_documents(chat, tmp_path):
    sets = {
        write_rows(tmp_path / f"{n}.jsonl", generate_qa_rows(size, qas=(1, 1), name=n)): w
        for n, size, w in (("a", 10, 3), ("b", 70, 1))
    }
    counts = Counter(context.split()[0] for context, _, _ in read_back(prepare_corpus(sets, chat), chat))
    assert [count for name, count in counts.items() if name[0] == "a"] == [6] * 10
    assert [count for name, count in counts.items() if name[0] == "b"] == [1] * 20


@pytest.mark.parametrize("options", [{}, {"add_negative_prompt": True}, {"is_paraphrased": True}])
def test_the_training_split_excludes_held_out_documents(chat, tmp_path, options):
    rows = [row | {"variation": f"again {row['context']}"} for row in generate_qa_rows(20)]
    corpus = prepare_corpus(
        [write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.parquet", rows[::2])], chat, **options
    )
    rest, held_out = corpus.split(5, seed=1)
    documents = corpus.hold_out(5, seed=1)[1]
    assert len({rest.fingerprint, held_out.fingerprint, corpus.fingerprint}) == 3
    assert len(documents) == 5 and documents == held_out.read_documents() and len(rest.read_documents()) == 15
    trained, tested = (repr(read_back(part, chat)) for part in (rest, held_out))
    for row in rows:
        is_held = row["context"] in [document.context for document in documents]
        for text in (row["context"], row["responses"][0]):
            assert (text in tested, text in trained) == (is_held, not is_held)
    assert corpus.hold_out(0)[1] == []
    with pytest.raises(CtxToLoraError, match="Cannot hold out 20 of 20"):
        corpus.split(20)


@pytest.mark.parametrize(("set_format", "kind"), [("numpy", "ndarray"), ("list", "list"), ("torch", "Tensor")])
def test_set_format(chat, set_format, kind):
    pack = prepare_corpus("bundled/qa.jsonl", chat, set_format=set_format).packs(PackingConfig())[0]
    assert {type(value).__name__ for value in vars(pack).values() if value is not None} == {kind}


def test_contexts_can_have_another_tokenizer(chat, gemma_chat, tmp_path):
    (row,) = generate_qa_rows(1)
    data = DataConfig(train=write_rows(tmp_path / "qa.jsonl", [row]), ctx_tokenizer=gemma_chat.name)
    (pack,) = prepare(data, chat).packs(PackingConfig())
    assert gemma_chat.detokenize(pack.context_ids) == f"<bos><start_of_turn>user\n {row['context']}"
    assert row["prompts"][0] in chat.decode(pack.input_ids)
