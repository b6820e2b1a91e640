import random
import textwrap

import pytest

from ctx_to_lora.retrieval.splitting import split_passages


def count_words(text):
    return len(text.split())


def split_texts(text, max_tokens=100, count_tokens=count_words):
    return [passage.text for passage in split_passages(text, max_tokens, count_tokens)]


def make_paragraph(topic, sentence_count=8):
    return " ".join(f"The {topic} was measured again on day {day} there." for day in range(sentence_count))


PARAGRAPHS = [make_paragraph(topic) + " Done." for topic in ("river", "glacier", "harbor")]


@pytest.mark.parametrize("separator", ["\n\n", "\n", "\r\n\r\n", "\n \n\n"])
def test_each_paragraph_is_a_passage(separator):
    assert split_texts(separator.join(PARAGRAPHS)) == PARAGRAPHS


@pytest.mark.parametrize("separator", ["\n\n", "\n"])
def test_hard_wrapped_paragraphs_are_unwrapped(separator):
    paragraphs = [make_paragraph(topic) for topic in ("river", "flood", "storm")]
    assert split_texts(separator.join(textwrap.fill(paragraph, 72) for paragraph in paragraphs)) == paragraphs


def test_headings_stay_with_their_sections():
    text = f"# Notes\n\n## Budget\n- 40 dollars\n- approved\n\n## Survey\n\n{PARAGRAPHS[0]}\n\n{PARAGRAPHS[1]}\n\n# End"
    passages = split_passages(text, 100, count_words)
    assert [passage.text for passage in passages] == [
        "# Notes\n## Budget\n- 40 dollars\n- approved",
        f"## Survey\n{PARAGRAPHS[0]}",
        f"## Survey\n{PARAGRAPHS[1]}",
        "# End",
    ]
    assert [passage.parent_headings for passage in passages] == ["# Notes"] * 3 + [""]


@pytest.mark.parametrize("heading", ["Survey\n======", "Survey\n------", "2.1 Survey"])
def test_other_headings_start_a_section(heading):
    assert split_texts(f"It rained.\n\n{heading}\n\nIt is done.") == ["It rained.", f"{heading}\nIt is done."]


def test_a_comment_in_a_code_block_is_not_a_heading():
    code = "```sh\n# install it\n\nmake\n```"
    assert split_texts(f"# Setup\n{code}\n# Use\nRun it.") == [f"# Setup\n{code}", "# Use\nRun it."]


def test_each_part_of_a_table_has_the_header():
    header = ["| part | price |", "|---|---|"]
    rows = [f"| bolt{i} | {i} |" for i in range(60)]
    tables = [text.split("\n") for text in split_texts("\n".join(header + rows))]
    assert len(tables) > 2
    assert all(lines[:2] == header for lines in tables)
    assert [row for lines in tables for row in lines[2:]] == rows


def test_a_list_is_split_between_top_level_items():
    items = [f"- Task {i} is open\n  - Its owner is person {i}" for i in range(40)]
    texts = split_texts("\n".join(items))
    assert len(texts) > 2
    assert all(text.startswith("- Task") for text in texts)
    assert "\n".join(texts) == "\n".join(items)


@pytest.mark.parametrize("width", [31, 10_000])
def test_chinese_is_split_between_sentences(width):
    text = "青石镇在河的东边，有三座桥。" * 40
    texts = split_texts("\n".join(textwrap.wrap(text, width)), count_tokens=len)
    assert "".join(texts) == text
    assert all(part.endswith("。") for part in texts)


@pytest.mark.parametrize("seed", range(40))
def test_no_character_is_lost_and_no_passage_exceeds_the_limit(seed):
    rng = random.Random(seed)
    fragments = ["\n", "\n\n", "\n# ", "\n```\n", "\n- ", " | ", "\n---\n", ". ", "  ", "青石。", "x" * 90, "\t", "\f"]
    text = "a" + "".join(rng.choice(fragments) if rng.random() < 0.3 else f" word{i}" for i in range(300))
    max_tokens = rng.choice([16, 60, 300])
    passages = split_passages(text, max_tokens, len)
    assert all(0 < passage.token_count == len(passage.text) <= max_tokens for passage in passages)
    output = iter("".join(passage.text for passage in passages))
    assert all(character in output for character in "".join(text.split()))  # a subsequence, as headings repeat
