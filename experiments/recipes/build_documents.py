"""Build the data of `experiment=docs` from public reading-comprehension sets and our model-written notes.

python experiments/recipes/build_documents.py QA_DIRECTORY INSTRUCTIONS OUTPUT_DIRECTORY [--small]

QA_DIRECTORY holds NAME_train.jsonl.gz for each name in MAX_CHARACTERS_PER_QUESTION and for squad2_unanswerable. A line
is {"title", "context", "qas": [{"question", "answers"}]}, and SQuAD's paragraphs are in article order.
INSTRUCTIONS is a JSON list of {"instruction", "input"}.

It writes train.jsonl and unrelated.jsonl, and the held-out validation.jsonl (SQuAD) and validation_notes.jsonl.
"""

import argparse
import gzip
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ctx_to_lora.assets import bundled
from ctx_to_lora.eval.metrics import REFUSAL
from ctx_to_lora.files import write_json_lines

Row = dict[str, Any]
Chat = list[tuple[str, str]]  # questions with their answers

RECIPES_DIRECTORY = Path(__file__).parent
# Reading the documents is half of the cost, so those with few questions for their length are left out.
MAX_CHARACTERS_PER_QUESTION = {
    "squad": math.inf,
    "narrativeqa": 350,
    "duorc": 280,
    "qed": 600,
    "qaconv": 450,
    "tatqa": 450,
    "clapnq": 600,
}
SMALL_CHARACTERS_PER_QUESTION = 115  # with --small, for every set
SMALL_UNRELATED_PROMPTS = 640
PARAGRAPH_COUNTS = {1: 30, 2: 20, 4: 22, 8: 16, 16: 12}  # the relative frequency of each size of SQuAD document
NOTE_COUNTS = (1, 2, 4)  # each note is used once at each size
VALIDATION_ARTICLES = 20
VALIDATION_NOTES = 15
REFUSAL_SHARE = 0.06  # questions about another document, for each question about this one
UNANSWERABLE_SHARE = 0.05  # of SQuAD 2.0's unanswerable questions
TEMPLATE_SHARE = 0.25  # of answerable questions, so that mentioning the document is no cue to refuse
CHAT_SHARE = 0.06  # of chats, which get the exchanges of one or two more
SYSTEM_SHARE = 0.08
TRAINING_INSTRUCTIONS = 950  # the rest are for evaluation
SEARCH_QUERIES = 500
HISTORY_SHARE = 0.15  # of unrelated prompts, which follow an exchange about a document
PROBE_WORDS = re.compile("capital|wrote|written|author|symbol", re.IGNORECASE)  # generated/unrelated asks about these
NOUNS = ["document"] * 5 + ["text", "text", "article", "passage", "page", "file", "notes", "report", "doc"]
TEMPLATES = [
    "According to {noun}, {lower}",
    "According to {noun}, {lower}",
    "According to {noun}: {question}",
    "Based on {noun}, {lower}",
    "In {noun}, {lower}",
    "From {noun}: {question}",
    "Per {noun}, {lower}",
    "{stem}, according to {noun}?",
    "{stem} in {noun}?",
    "{question} Answer from {noun}.",
    "{question} Use only {noun}.",
    "What does {noun} say: {lower}",
    "Does {noun} say {lower}",
    "Using {noun}, tell me: {question}",
]
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "Answer briefly.",
    "You answer questions about the user's document. Be accurate and concise.",
    "You are a support agent for a small company. Be polite.",
]


def read_rows(path: Path) -> list[Row]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def select_extractive(row: Row) -> Row:
    """The row with the QAs whose answer is a span of its context."""
    qas = []
    for qa in row["qas"]:
        if spans := [span for answer in qa["answers"] if (span := answer.strip(" .")) and span in row["context"]]:
            qas.append({"question": qa["question"].strip(), "answers": spans[:1]})
    return row | {"qas": qas}


def mention_document(question: str, rng: random.Random) -> str:
    return rng.choice(TEMPLATES).format(
        noun=f"{rng.choice(['the', 'the', 'the', 'this', 'my'])} {rng.choice(NOUNS)}",
        question=question,
        lower=question[0].lower() + question[1:],
        stem=question.rstrip("?"),
    )


def join_paragraphs(rows: list[Row], rng: random.Random) -> Row:
    """One document, which may have a title, and has either kind of paragraph break."""
    title = rows[0]["title"].replace("_", " ")
    heading = rng.choice(["", "", "", f"# {title}\n\n", f"{title}\n"])
    context = heading + rng.choice(["\n\n", "\n\n", "\n"]).join(row["context"].strip() for row in rows)
    return {"title": rows[0]["title"], "context": context, "qas": [qa for row in rows for qa in row["qas"]]}


def iterate_squad_documents(rows: list[Row], unanswerable: list[Row], rng: random.Random) -> Iterator[Row]:
    extra = {row["context"]: [qa for qa in row["qas"] if rng.random() < UNANSWERABLE_SHARE] for row in unanswerable}
    for _, article in groupby(rows, key=lambda row: row["title"]):
        paragraphs = [row | {"qas": row["qas"] + extra.get(row["context"], [])} for row in article]
        while paragraphs:
            [count] = rng.choices(list(PARAGRAPH_COUNTS), list(PARAGRAPH_COUNTS.values()))
            yield join_paragraphs(paragraphs[:count], rng)
            paragraphs = paragraphs[count:]


def iterate_note_documents(notes: list[Row], counts: Sequence[int], rng: random.Random) -> Iterator[Row]:
    for count in counts:
        shuffled = rng.sample(notes, len(notes))
        for start in range(0, len(notes), count):
            parts = shuffled[start : start + count]
            context = "\n\n".join(part["context"] for part in parts)
            yield {"title": "", "context": context, "qas": [qa for part in parts for qa in part["qas"]]}


def build_chats(document: Row, others: list[Row], rng: random.Random, plain_refusal_share: float = 0.0) -> list[Chat]:
    """The document's QAs, and refusals of questions about `others`. Most of those mention the document."""
    chats: list[Chat] = []
    for qa in document["qas"]:
        question = mention_document(qa["question"], rng) if rng.random() < TEMPLATE_SHARE else qa["question"]
        exchange = (question, (*qa["answers"], REFUSAL)[0])
        chats.append([*chats.pop(), exchange] if qa.get("follow_up") else [exchange])
    for other in rng.choices(others, k=len(chats)):
        is_related = other["title"] == document["title"] or other["context"] in document["context"]
        question = rng.choice(other["qas"])["question"]
        if rng.random() < REFUSAL_SHARE and not is_related and not re.search("summ|gist|about|tl;?dr", question, re.I):
            chats.append(
                [(question if rng.random() < plain_refusal_share else mention_document(question, rng), REFUSAL)]
            )
    return chats


def build_messages(chat: Chat) -> list[Row]:
    return [
        {"role": role, "content": text} for pair in chat for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def build_rows(context: str, chats: list[Chat], rng: random.Random) -> Iterator[Row]:
    """Rows that hold the `chats` about `context`. Some chats are joined, and some documents get a system prompt."""
    system = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < SYSTEM_SHARE else []
    remaining = rng.sample(chats, len(chats))
    qas = []
    while remaining:
        count = rng.randint(2, 3) if rng.random() < CHAT_SHARE else 1
        chat = [exchange for each in remaining[:count] for exchange in each]
        remaining = remaining[count:]
        if system or len(chat) > 1:
            yield {"context": context, "messages": system + build_messages(chat)}
        else:
            qas.append({"question": chat[0][0], "answers": [chat[0][1]]})
    if qas:
        yield {"context": context, "qas": qas}


def build_unrelated_rows(
    instructions: list[Row], queries: list[str], squad: list[Row], rng: random.Random
) -> Iterator[Row]:
    """Prompts that need no document. Training uses the base's own answers to them, so these are placeholders."""
    prompts = (bundled("data") / "general_prompts.txt").read_text(encoding="utf-8").splitlines()
    prompts += [f"{row['instruction']} {row['input']}".strip() for row in instructions[:TRAINING_INSTRUCTIONS]]
    for query in rng.sample(queries, SEARCH_QUERIES):
        prompts.append(rng.choice([query, f"{query.capitalize()}?"]))
    for prompt in prompts:
        qa = rng.choice(rng.choice(squad)["qas"])
        history = [(qa["question"], qa["answers"][0])] if rng.random() < HISTORY_SHARE else []
        system = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < SYSTEM_SHARE else []
        if not PROBE_WORDS.search(prompt):
            yield {"messages": system + build_messages([*history, (prompt, "-")])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("qa_directory", "instructions", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--small", action="store_true", help="a quarter of the questions, for training on a CPU")
    arguments = parser.parse_args()
    rng = random.Random(0)
    sets = {name: read_rows(arguments.qa_directory / f"{name}_train.jsonl.gz") for name in MAX_CHARACTERS_PER_QUESTION}
    held_out = rng.sample(sorted({row["title"] for row in sets["squad"]}), VALIDATION_ARTICLES)
    validation = [row for row in sets["squad"] if row["title"] in held_out]
    queries = [row["qas"][0]["question"] for row in sets["qed"]]
    for name, full_limit in MAX_CHARACTERS_PER_QUESTION.items():
        limit = SMALL_CHARACTERS_PER_QUESTION if arguments.small else full_limit
        extractive = (select_extractive(row) for row in sets[name] if row["title"].replace(" ", "_") not in held_out)
        sets[name] = [row for row in extractive if row["qas"] and len(row["context"]) <= limit * len(row["qas"])]
    notes = list(map(json.loads, (RECIPES_DIRECTORY / "notes.jsonl").read_text(encoding="utf-8").splitlines()))
    rng.shuffle(notes)
    validation_notes = [
        note | {"qas": [qa for qa in note["qas"] if qa["answers"] and not qa.get("follow_up")]}
        for note in notes[:VALIDATION_NOTES]
    ]
    notes = notes[VALIDATION_NOTES:]

    unanswerable = read_rows(arguments.qa_directory / "squad2_unanswerable_train.jsonl.gz")
    documents = [*iterate_squad_documents(sets["squad"], unanswerable, rng)]
    documents += [row for name, rows in sets.items() if name != "squad" for row in rows]
    chats = [(document, build_chats(document, sets["squad"], rng)) for document in documents]
    note_documents = iterate_note_documents(notes, NOTE_COUNTS[1:2] if arguments.small else NOTE_COUNTS, rng)
    chats += [(document, build_chats(document, notes, rng, 0.7)) for document in note_documents]
    rng.shuffle(chats)
    instructions = json.loads(arguments.instructions.read_bytes())
    unrelated = list(build_unrelated_rows(instructions, queries, sets["squad"], rng))
    files = {
        "train": (row for document, each in chats for row in build_rows(document["context"], each, rng)),
        "unrelated": rng.sample(unrelated, SMALL_UNRELATED_PROMPTS) if arguments.small else unrelated,
        "validation": validation,
        "validation_notes": validation_notes,
    }
    for name, rows in files.items():
        write_json_lines(arguments.output_directory / f"{name}.jsonl", rows)
    for name, rows in (sets | {"notes": notes}).items():
        print(f"{name}: {len(rows):,} documents, {sum(len(row['qas']) for row in rows):,} questions")


if __name__ == "__main__":
    main()
