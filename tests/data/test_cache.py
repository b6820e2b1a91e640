import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ctx_to_lora.data import ChatFormat, PackingConfig, preparation
from tests.data.samples import generate_qa_rows, prepare_corpus, read_back, write_rows
from tests.tiny_tokenizers import CHATML_TEMPLATE, TEXT, save_chatml_tokenizer


@pytest.fixture
def written(small_batches, monkeypatch):
    """The name of each shard that is tokenized, and the thread that did it."""
    calls = []
    real = preparation.write_shard

    def write_and_count(path, *rest):
        calls.append((path.name, threading.get_ident()))
        real(path, *rest)

    monkeypatch.setattr(preparation, "write_shard", write_and_count)
    return calls


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "qa.jsonl", generate_qa_rows(12))


def test_other_limits_and_another_path_tokenize_nothing(chat, source, tmp_path, written):
    prepare_corpus(source, chat)
    assert len(written) == 4
    moved = str(shutil.copy(source, tmp_path / "moved.jsonl"))
    prepare_corpus(moved, chat, max_qas_len=90, max_qas_per_sample=2, base_model_max_len=80).packs(
        PackingConfig(99, 99)
    )
    assert len(written) == 4


def test_new_content_a_new_template_or_a_new_tokenizer_is_prepared_again(source, tmp_path):
    directory = tmp_path / "model"
    template = tmp_path / "chat.jinja"

    def read_texts():
        chat = ChatFormat.from_pretrained(directory, template=template)
        return read_back(prepare_corpus(source, chat), chat)

    save_chatml_tokenizer(directory)
    template.write_text(CHATML_TEMPLATE)
    assert "You are helpful" in read_texts()[0][1]
    template.write_text(CHATML_TEMPLATE.replace("helpful", "careful"))
    before = read_texts()
    assert "You are careful" in before[0][1]
    save_chatml_tokenizer(directory, TEXT[::-1])
    assert read_texts() == before
    stat = Path(source).stat()
    Path(source).write_text(Path(source).read_text().replace("doc", "cod"))
    os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read_texts()[0][0].startswith("cod0")


KILLED = """
import os, signal, sys
import pyarrow as pa
from ctx_to_lora.data import ChatFormat, DataConfig, prepare
from ctx_to_lora.data.readers import batches
batches.BATCH_ROWS, new_file = 3, pa.ipc.new_file
started = []
def dying(file, schema):
    started.append(file)
    if len(started) == 4:
        file.write(b"half a shard")
        os.kill(os.getpid(), signal.SIGKILL)
    return new_file(file, schema)
pa.ipc.new_file = dying
prepare(DataConfig(train=sys.argv[1]), ChatFormat.from_pretrained(sys.argv[2]))
"""


def test_a_killed_run_resumes(chat, source, tmp_path, written):
    ChatFormat.from_pretrained(chat.name)
    assert subprocess.run([sys.executable, "-c", KILLED, source, chat.name]).returncode == -signal.SIGKILL
    finished = len(list((tmp_path / "cache").glob("tokens/*/*.arrow")))
    resumed = read_back(prepare_corpus(source, chat), chat)
    assert finished and len(written) == 4 - finished
    assert [answer for _, _, answer in resumed] == sorted(a for row in generate_qa_rows(12) for a in row["responses"])


def test_two_workers_divide_the_shards(chat, source, written, monkeypatch):
    barrier = threading.Barrier(2, timeout=60)
    original_write_shard = preparation.write_shard

    def write_after_barrier(*arguments):
        barrier.wait()
        original_write_shard(*arguments)

    monkeypatch.setattr(preparation, "write_shard", write_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: prepare_corpus(source, chat), range(2))
    assert len(written) == len({name for name, _ in written}) == 4
    assert len({thread for _, thread in written}) > 1
    assert read_back(first, chat) == read_back(second, chat)


def test_a_lost_shard_and_a_damaged_one_are_written_again(chat, source, tmp_path, written):
    before = read_back(prepare_corpus(source, chat), chat)
    shard = next((tmp_path / "cache").glob("tokens/*/000002.arrow"))
    shard.unlink()
    assert read_back(prepare_corpus(source, chat), chat) == before and len(written) == 5
    shard.write_bytes(shard.read_bytes()[:100])
    assert read_back(prepare_corpus(source, chat), chat) == before and len(written) == 6
