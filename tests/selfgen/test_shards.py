from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ctx_to_lora.data import IGNORE, ChatFormat, DataConfig, PackingConfig, prepare, read_documents
from ctx_to_lora.selfgen import prompts
from ctx_to_lora.selfgen.backend import Scores
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.pipeline import selfgen
from ctx_to_lora.selfgen.shards import align_logprobs
from ctx_to_lora.top_k import ZERO_LOGPROB, TopKLogprobs
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.objective import Objective
from tests.selfgen.helpers import read_rows
from tests.tiny_models import load_base, load_stock_model
from tests.tiny_tokenizers import save_chatml_tokenizer

ANSWERS = SelfgenConfig(keep_questions=True, max_answer_tokens=40, top_k=6, validation_share=0)


def load_single_pack(source, directory, **options):
    data = DataConfig(train=str(source), **options)
    [pack] = prepare(data, ChatFormat.from_data_config(directory, data)).packs(PackingConfig(8192, 8192))
    return pack


def test_row_j_is_the_teachers_distribution_for_the_students_token_j(tiny_model, documents, tmp_path):
    selfgen(documents, tmp_path / "qa", tiny_model, ANSWERS)
    chat = ChatFormat.from_pretrained(tiny_model.name)
    stock = load_stock_model(tiny_model.name)
    checked = 0
    for row in read_rows(tmp_path / "qa"):
        for i, (question, ids) in enumerate(zip(row["prompts"], row["input_ids"], strict=True)):
            start, end = row["response_start_end"][i]
            [seen] = chat.encode_prompts([prompts.build_answer_request(row["context"], question, ANSWERS.instruction)])
            assert ids[:start] == chat.encode_prompts([question])[0]
            assert (end, ids[-1]) == (len(ids), chat.stop_ids[0])
            with torch.no_grad():
                top = stock(torch.tensor([seen + ids[start:-1]])).logits[0, len(seen) - 1 :].log_softmax(-1).topk(6)
            assert row["logprobs_indices"][i] == top.indices.tolist()
            assert top.indices[:, 0].tolist() == ids[start:]
            np.testing.assert_allclose(np.array(row["logprobs_vals"][i], float), top.values, atol=2e-3, rtol=1e-3)
            checked += end - start
    assert checked > 50


def test_the_training_loss_is_zero_when_the_student_is_the_teacher(tiny_model, documents, tmp_path, monkeypatch):
    monkeypatch.setattr(
        prompts, "build_answer_request", lambda _, question, __: [{"role": "user", "content": question}]
    )
    selfgen(documents, tmp_path / "qa", tiny_model, ANSWERS)
    pack = load_single_pack(tmp_path / "qa", tiny_model.name, use_kl_loss=True)
    objective = Objective(load_base(tiny_model.name), ["model.layers.0.mlp.down_proj"], TrainConfig(cache_gb=0))

    answers = LabeledBatch.from_pack(pack)

    def compute_loss(shift):
        teacher = TopKLogprobs(*(rows.roll(shift, 0) for rows in objective.get_stored_teacher(pack)))
        total, weight = objective.compute_loss(answers, objective.compute_hidden_states(answers, {}), teacher)
        return float(total / weight)

    assert compute_loss(0) < 1e-3
    assert min(compute_loss(1), compute_loss(-1)) > 1


@pytest.mark.parametrize("answer_space", [True, False])
def test_stored_ids_are_what_training_makes_of_the_text(tiny_model, documents, tmp_path, answer_space):
    config = replace(ANSWERS, keep_questions=False, questions=0, lookups=0, repeat=True, answer_space=answer_space)
    manifest = selfgen(documents, tmp_path / "qa", tiny_model, config)
    assert manifest["kinds"].keys() == {"cloze", "continuation", "repeat", "summary"}
    stored, text = (
        load_single_pack(tmp_path / "qa", tiny_model.name, answer_space=answer_space, use_kl_loss=kl)
        for kl in (True, False)
    )
    assert stored.labels.tolist() == text.labels.tolist()
    assert stored.teacher_ids[:, 0].tolist() == text.labels[text.labels != IGNORE].tolist()


@pytest.mark.parametrize(
    ("teacher", "student", "taken"),
    [
        ([5, 6, 7, 2], [5, 6, 7, 2], [0, 1, 2, 3]),
        ([8, 9, 6, 7, 2], [5, 6, 7, 2], [None, 2, 3, 4]),  # "Den", "ver" became " Denver"
        ([8, 5, 5, 2], [5, 5, 5, 2], [None, 1, 2, 3]),  # "no no no"
        ([8, 6, 7, 3, 4, 2], [5, 6, 7, 2], [None, 1, 2, 5]),  # a space and a newline before the end were stripped
        ([5, 6, 1], [5, 6, 2], [0, 1, None]),  # it ended with its other stop token
    ],
)
def test_only_tokens_that_the_teacher_wrote_get_its_rows(teacher, student, taken):
    scores = Scores(teacher, np.array([[t, 100 + j] for j, t in enumerate(teacher)]), np.full((len(teacher), 2), -1.0))
    ids, logprobs = align_logprobs(student, scores, 2)
    assert ids[:, 0].tolist() == student
    assert [None if ids[j, 1] == token else ids[j, 1] - 100 for j, token in enumerate(student)] == taken
    assert all(
        row == ([0, ZERO_LOGPROB] if a == b else [-1, -1]) for (a, b), row in zip(ids, logprobs.tolist(), strict=True)
    )


def test_a_shard_of_format_1_is_still_read(tmp_path):
    shard = Path(__file__).with_name("format_1.parquet")
    [document] = read_documents(shard)
    assert document.context == "The ferry leaves at 9."
    assert [(qa.question, qa.answers) for qa in document.qas] == [("When?", ("At 9",)), ("Fill: ____", ("ferry",))]
    tokenizer = save_chatml_tokenizer(tmp_path, text="")  # one token per byte
    pack = load_single_pack(shard, tmp_path, use_kl_loss=True)
    assert tokenizer.decode(pack.teacher_ids[:, 0].tolist()) == " At 9<|im_end|> ferry<|im_end|>"
    assert pack.teacher_logprobs[:, 0].tolist() == [0] + [-0.5] * 5 + [0] * 7
