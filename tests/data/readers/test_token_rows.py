"""Self-generated data that holds token ids and a teacher's log-probabilities."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctx_to_lora.data import IGNORE, ChatFormat, PackingConfig, read_documents
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import add_teacher_columns, generate_qa_rows, prepare_corpus, read_back, write_rows
from tests.tiny_tokenizers import CHATML_TEMPLATE

ROWS = [*generate_qa_rows(5), {"context": "nothing was answered", "prompts": [], "responses": []}]


def build_doc_to_lora_rows(chat):
    """No text. The document is a whole user turn, after what an empty system message leaves."""
    rows = add_teacher_columns(chat, ROWS)
    for row in rows:
        del row["prompts"], row["responses"]
        before, _, after = chat.detokenize(chat.encode_prompts(["@@"])[0]).partition("@@")
        row["ctx_ids"] = chat.tokenizer.encode(f"{before}\n\n{row.pop('context')}{after}", add_special_tokens=False)
    return rows


def write_selfgen_shard(chat, directory, rows=None, **changes):
    metadata = {"format_version": 1, "model": "writer", "tokenizer": chat.vocabulary_fingerprint, "answer_space": True}
    write_rows(directory / "train" / "000.parquet", rows or add_teacher_columns(chat, ROWS), metadata | changes)
    (directory / "manifest.json").write_text("{}")
    return str(directory)


def assert_aligned(corpus):
    for pack in corpus.packs(PackingConfig(300, 300)):
        assert np.array_equal(pack.teacher_ids, pack.labels[pack.labels != IGNORE][:, None] // np.arange(1, 5))
        assert pack.teacher_logprobs.dtype == np.float32 and (pack.teacher_logprobs == [-0.5, -1.5, -2.5, -3.5]).all()


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_doc_to_lora_rows_give_the_text_and_the_teacher(any_chat, tmp_path, suffix):
    text = write_rows(tmp_path / "text.jsonl", ROWS)
    ids = write_rows(tmp_path / f"ids{suffix}", build_doc_to_lora_rows(any_chat))
    assert read_documents(ids, chat=any_chat) == read_documents(text)
    plain, distilled = (prepare_corpus(ids, any_chat, use_kl_loss=kl) for kl in (False, True))
    assert (
        read_back(plain, any_chat)
        == read_back(distilled, any_chat)
        == read_back(prepare_corpus(text, any_chat), any_chat)
    )
    assert plain.packs(PackingConfig())[0].teacher_ids is None
    assert_aligned(distilled)


def test_narrow_and_fixed_size_columns(chat, tmp_path, small_batches):
    table = pa.Table.from_pylist(build_doc_to_lora_rows(chat))
    for name, leaf in (("logprobs_vals", pa.float16()), ("logprobs_indices", pa.uint16())):
        column = table[name].cast(pa.large_list(pa.list_(pa.list_(leaf, 4))))
        table = table.drop_columns(name).append_column(name, column)
    pq.write_table(table, tmp_path / "ds.parquet")
    assert_aligned(prepare_corpus(str(tmp_path / "ds.parquet"), chat, use_kl_loss=True, train_split="train[1:]"))


def test_our_shards_give_the_teacher_or_else_their_text_to_any_model(chat, gemma_chat, tmp_path):
    directory = write_selfgen_shard(chat, tmp_path)
    assert_aligned(prepare_corpus(directory, chat, use_kl_loss=True))
    answers = [answer for _, _, answer in read_back(prepare_corpus(directory, gemma_chat), gemma_chat)]
    assert answers == [answer for row in ROWS for answer in row["responses"]]
    with pytest.raises(CtxToLoraError, match=r"those of writer, and .* has another vocabulary"):
        prepare_corpus(directory, gemma_chat, use_kl_loss=True)


def test_added_qas_and_a_smaller_k_get_rows_that_add_no_mass(chat, tmp_path):
    sets = [
        write_selfgen_shard(chat, tmp_path / "a"),
        write_selfgen_shard(chat, tmp_path / "b", add_teacher_columns(chat, generate_qa_rows(2, name="b"), 2)),
    ]
    (pack,) = prepare_corpus(sets, chat, use_kl_loss=True, add_repeat_prompt=True).packs(PackingConfig())
    assert np.array_equal(pack.teacher_ids[:, 0], pack.labels[pack.labels != IGNORE])
    assert np.unique(np.exp(pack.teacher_logprobs).sum(axis=1)) == pytest.approx([0.8297, 0.9419, 1], abs=1e-4)


def test_the_teacher_may_name_rows_of_the_head_that_no_token_has(llama, tmp_path):
    chat = ChatFormat.from_pretrained(llama)
    rows = add_teacher_columns(chat, ROWS[:1])
    rows[0]["logprobs_indices"][0][0][3] = 1023
    (pack,) = prepare_corpus(write_selfgen_shard(chat, tmp_path, rows), chat, use_kl_loss=True).packs(PackingConfig())
    assert pack.teacher_ids[0, 3] == 1023 > chat.vocab_size


def test_ids_that_do_not_belong_are_refused(chat, gemma_chat, tmp_path):
    with pytest.raises(CtxToLoraError, match=r"format version 2.*Upgrade"):
        prepare_corpus(write_selfgen_shard(chat, tmp_path / "later", format_version=2), chat)
    with pytest.raises(CtxToLoraError, match=r"Set data.answer_space=false"):
        prepare_corpus(write_selfgen_shard(chat, tmp_path / "space", answer_space=False), chat, use_kl_loss=True)
    (tmp_path / "chat.jinja").write_text(CHATML_TEMPLATE.replace("helpful", "careful"))
    other = ChatFormat.from_pretrained(chat.name, template=tmp_path / "chat.jinja")
    with pytest.raises(CtxToLoraError, match="chat template"):
        prepare_corpus(write_selfgen_shard(chat, tmp_path / "template"), other, use_kl_loss=True)
    foreign = write_rows(tmp_path / "foreign.parquet", build_doc_to_lora_rows(chat))
    with pytest.raises(CtxToLoraError, match=r"row 1: .*Name the model that wrote"):
        prepare_corpus(foreign, gemma_chat)
    with pytest.raises(CtxToLoraError, match="without its model's tokenizer"):
        read_documents(foreign)
    with pytest.raises(CtxToLoraError, match=r"use_kl_loss needs .*selfgen"):
        prepare_corpus("bundled/qa.jsonl", chat, use_kl_loss=True)


@pytest.mark.parametrize(
    ("column", "corrupt", "message"),
    [
        ("logprobs_vals", lambda rows: rows[1:], "one row for each token"),
        ("logprobs_vals", lambda rows: [[0.5] * 4 for _ in rows], "must be log-probabilities"),
        ("logprobs_indices", lambda rows: [rows[0][1:], *rows[1:]], "equally long"),
        ("logprobs_indices", lambda rows: [[10**6] * 4 for _ in rows], "ids run from"),
        ("response_start_end", lambda span: [span[0], span[1] + 1], "within them"),
        ("input_ids", lambda ids: [None, *ids[1:]], "integers"),
    ],
)
def test_malformed_rows_are_rejected(chat, tmp_path, column, corrupt, message):
    rows = build_doc_to_lora_rows(chat)
    rows[0][column][0] = corrupt(rows[0][column][0])
    with pytest.raises(CtxToLoraError, match=f"row 1: .*{message}"):
        prepare_corpus(write_rows(tmp_path / "ds.parquet", rows), chat, use_kl_loss=True)
