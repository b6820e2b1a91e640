import json
import subprocess
import sys

import pytest

from ctx_to_lora.cli.main import main
from ctx_to_lora.data import IGNORE, PackingConfig, packing_stats
from tests.data.samples import generate_qa_rows, prepare_corpus, write_rows


@pytest.fixture(scope="module")
def corpus(chat, tmp_path_factory):
    return prepare_corpus(
        write_rows(tmp_path_factory.mktemp("data") / "qa.jsonl", generate_qa_rows(400, qas=(1, 12))), chat
    )


def test_the_statistics_match_the_packs(corpus):
    stats = packing_stats(corpus, PackingConfig(400, 2000))
    packs = list(stats.plan)
    inputs, contexts = (sum(len(getattr(pack, name)) for pack in packs) for name in ("input_ids", "context_ids"))
    distinct_token_count = sum(
        len(chunk) for (chunk,) in corpus.chat.encode_documents([d.context for d in corpus.read_documents()])
    )
    assert (stats.documents, stats.packs, stats.qas) == (400, len(packs), sum(len(p.qa_document) for p in packs))
    assert stats.input_efficiency == pytest.approx(inputs / 400 / len(packs))
    assert stats.context_efficiency == pytest.approx(contexts / 2000 / len(packs))
    assert stats.loss_share == pytest.approx(sum((pack.labels != IGNORE).sum() for pack in packs) / inputs)
    assert stats.repeated_context_tokens == contexts - distinct_token_count > 0
    assert stats.packs_lower_bound == -(-inputs // 400) <= stats.packs
    assert stats.closed_by == {"input": stats.packs, "context": 0}
    assert stats.longest_qa_list > 400 >= stats.longest_sample


@pytest.mark.parametrize("budgets", [(2000, 16000), (16000, 300)])
def test_suggested_budgets_fill_both_sides(corpus, budgets):
    suggested = packing_stats(corpus, PackingConfig(*budgets)).suggested
    plan = corpus.packs(PackingConfig(suggested.max_input_tokens, suggested.max_context_tokens))
    assert plan.efficiency == (suggested.input_efficiency, suggested.context_efficiency)
    assert min(plan.efficiency) >= 0.95


def test_suggested_budgets_skip_nothing(corpus):
    stats = packing_stats(corpus, PackingConfig(55, 30))
    assert len(stats.skipped) == 2
    assert not corpus.packs(PackingConfig(stats.suggested.max_input_tokens, stats.suggested.max_context_tokens)).skipped


def test_a_pack_shows_its_masks_and_text_stays_text(chat, tmp_path):
    rows = [{"context": "<script>x</script>\x1b[2J", "question": "Who?", "answer": "<b>we</b>"}]
    stats = packing_stats(prepare_corpus(write_rows(tmp_path / "qa.jsonl", rows), chat))
    assert r"user\n[[ <script>x</script>\x1b[2J]]" in stats.pack_text()
    assert stats.pack_text().endswith(r"assistant\n[[ <b>we</b><|im_end|>]]")
    page = stats._repr_html_()
    assert "<script>" not in page and "<mark> &lt;b&gt;we&lt;/b&gt;" in page and "data:image/png" in page


def test_the_command_needs_neither_weights_nor_torch(chat, tmp_path):
    script = "import sys; from ctx_to_lora.cli.main import main; main(); assert 'torch' not in sys.modules"
    arguments = ["packing-stats", f"model.name={chat.name}", "data.train=bundled/qa.jsonl", f"out={tmp_path}"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert "Packing stats - Original samples: 6\n# Packed samples: 1\nAvg inp packing efficiency: 0." in printed
    result = json.loads((tmp_path / "result.json").read_text())
    assert [result[key] for key in ("documents", "qas", "skipped_qas", "samples", "packs")] == [6, 20, 0, 6, 1]
    assert (tmp_path / "lengths.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_refuses_bad_data_in_one_line(chat, tmp_path, capsys):
    source = write_rows(tmp_path / "qa.jsonl", [{"context": "c", "prompts": ["q"]}])
    with pytest.raises(SystemExit, match="1"):
        main(["packing-stats", f"model.name={chat.name}", f"data.train={source}", f"out={tmp_path / 'out'}"])
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"error: {source}, line 1: There is no responses or")


def test_the_command_shows_the_masks_of_chats(chat, tmp_path, capsys):
    source = write_rows(tmp_path / "dialogues (été).jsonl", [{"instruction": "Who?", "output": "we"}])
    main(["packing-stats", f"model.name={chat.name}", f"data.train={source}", f"out={tmp_path / 'résumé'}"])
    assert "Who?<|im_end|>\\n<|im_start|>assistant\\n[[ we<|im_end|>]]" in capsys.readouterr().out
    assert (tmp_path / "résumé" / "lengths.png").is_file()
