import datasets
import pytest

from ctx_to_lora.data import DataConfig, read_documents
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import generate_qa_rows, prepare_corpus, write_rows


def read_names(source, split="train", **options):
    return [document.context.split()[0] for document in read_documents(source, split, **options)]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("bounds", "rows"),
    [
        (":7", slice(7)),
        ("4:13", slice(4, 13)),
        ("-5:", slice(15, 20)),
        (":-1", slice(19)),
        ("10%:55%", slice(2, 11)),
        (":99", slice(20)),
    ],
)
def test_slices_run_across_files(tmp_path, small_batches, suffix, bounds, rows):
    write_rows(tmp_path / f"a{suffix}", generate_qa_rows(20)[:11])
    write_rows(tmp_path / f"b{suffix}", generate_qa_rows(20)[11:])
    assert read_names(tmp_path / f"*{suffix}", f"train[{bounds}]") == [f"doc{row}" for row in range(20)][rows]


@pytest.mark.parametrize(
    "files",
    [
        ("train/0.parquet", "validation/0.parquet"),
        ("train-v1.json", "dev-v1.json"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"),
        ("qa.jsonl", "qa_val.jsonl"),
        ("notes.jsonl", "squad_dev.json"),
        ("squad_train.json", "dev_drop.json"),
        ("training.jsonl", "validation.jsonl"),
        ("train/ds_000_level_0_0000.parquet", "train/ds_000_level_0_val_0000.parquet"),
    ],
)
def test_the_splits_of_a_directory_are_read_separately(tmp_path, files):
    for name, file in zip(("train", "held"), files, strict=True):
        write_rows(tmp_path / file, generate_qa_rows(1, name=name))
    (tmp_path / "manifest.json").write_text('{"format_version": 1}')
    assert read_names(tmp_path) == ["train0"]
    assert read_names(tmp_path, None) == ["held0"]
    with pytest.raises(CtxToLoraError, match="has no test split"):
        read_names(tmp_path, "test")


@pytest.mark.parametrize("split", ["train", None])
@pytest.mark.parametrize(
    "stems",
    [
        ("product_testing", "safety_training"),
        ("blood_test", "dev_tools", "night_train", "sales", "test_procedures"),
        ("safety", "safety_training", "training"),
        ("sales/a", "testing/a_b"),
    ],
)
def test_topic_words_are_not_split_names(tmp_path, stems, split):
    for stem in stems:
        write_rows(tmp_path / f"{stem}.jsonl", generate_qa_rows(1, name=stem))
    assert sorted(read_names(tmp_path, split)) == sorted(f"{stem}0" for stem in stems)


def test_omitted_files_are_listed(tmp_path, caplog):
    for name in ("qa.jsonl", "qa_test.jsonl", "old.xls", "README.md"):
        write_rows(tmp_path / name, generate_qa_rows(1, name=name))
    assert read_names(tmp_path) == ["qa.jsonl0"]
    assert "qa_test.jsonl: not in the train split" in caplog.text and "old.xls: not a kind" in caplog.text
    assert "README" not in caplog.text


def test_self_gen_names_are_found_under_the_root(tmp_path):
    name = "self_gen/google/gemma-2-2b-it_temp_0.0/fw_qa_v2_2k_len_level_2_tiny"
    write_rows(tmp_path / name / "train" / "ds.parquet", generate_qa_rows(3))
    assert read_names(name, "train[:2]", root=str(tmp_path)) == ["doc0", "doc1"]


def test_a_set_saved_by_datasets(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(generate_qa_rows(2))).save_to_disk(tmp_path)
    assert read_names(tmp_path) == ["doc0", "doc1"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real builders of `datasets`, with a local directory as the Hub. Records each request."""
    requested = []
    load = datasets.load_dataset_builder

    def from_directory(repository, config):
        requested.append(repository)
        if not (tmp_path / "hub" / repository).is_dir():
            raise FileNotFoundError(f"Dataset '{repository}' doesn't exist.")
        return load(str(tmp_path / "hub" / repository), config, cache_dir=str(tmp_path / "downloads"))

    monkeypatch.setattr(datasets, "load_dataset_builder", from_directory)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return requested


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_sets(hub, tmp_path, chat, streaming):
    file = tmp_path / "hub/org/set/train.parquet"
    write_rows(file, generate_qa_rows(10))
    write_rows(file.with_name("validation.parquet"), generate_qa_rows(1, name="held"))
    assert read_names("org/set", "train[20%:4]", streaming=streaming) == ["doc2", "doc3"]
    assert read_names("org/set", None, streaming=streaming) == ["held0"]
    assert any((tmp_path / "downloads").rglob("*.arrow")) != streaming
    assert len(prepare_corpus("org/set", chat, streaming=streaming)) == 10
    write_rows(file, generate_qa_rows(12))
    assert len(prepare_corpus("org/set", chat, streaming=streaming)) == 12
    with pytest.raises(CtxToLoraError, match="test split of org/set"):
        read_names("org/set", "test", streaming=streaming)
    with pytest.raises(CtxToLoraError, match=r"no data at org/other.*from the Hub failed"):
        read_names("org/other")


@pytest.mark.parametrize("source", ["qa.jsonl", "mine/qa.parquet", "notes/privte", "self_gen/a/b/c", "*.csv"])
def test_a_mistyped_local_name_is_not_sent_to_the_hub(hub, tmp_path, source):
    (tmp_path / "notes").mkdir()
    with pytest.raises(CtxToLoraError, match="Found no data at"):
        read_names(source)
    assert not hub


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_qas_len": -1}, "positive or null"),
        ({"train": {"a": 1, "b": 0}}, "weight of b"),
        ({"train": ["a", {"source": "b", "weight": 1}]}, "every set"),
        ({"train": "a", "columns": {"text": "x"}}, "data.columns has the key 'text'"),
        ({"is_pretrain": True, "add_ctx_to_chat": True}, "Turn one of them off"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(CtxToLoraError, match=message):
        DataConfig(**options)
    with pytest.raises(CtxToLoraError, match="Cannot read the split"):
        read_names("bundled/qa.jsonl", "train[5]")
