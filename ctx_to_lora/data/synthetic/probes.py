"""Two small model-written datasets that measure an adapter's effect on the base's own knowledge."""

import random

from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.data.synthetic import fact_sheets

_CAPITALS = dict(
    pair.split(":")
    for pair in """
    France:Paris Italy:Rome Spain:Madrid Germany:Berlin Japan:Tokyo China:Beijing Russia:Moscow Egypt:Cairo
    Greece:Athens Portugal:Lisbon Austria:Vienna Ireland:Dublin Poland:Warsaw Norway:Oslo Sweden:Stockholm
    Canada:Ottawa Peru:Lima Cuba:Havana Kenya:Nairobi Thailand:Bangkok
    """.split()
)
_AUTHORS = {
    "Hamlet": "Shakespeare",
    "Oliver Twist": "Dickens",
    "Pride and Prejudice": "Austen",
    "War and Peace": "Tolstoy",
    "Animal Farm": "Orwell",
    "The Iliad": "Homer",
    "Moby-Dick": "Melville",
    "The Hobbit": "Tolkien",
    "Tom Sawyer": "Twain",
    "The Origin of Species": "Darwin",
}
_SYMBOLS = {"gold": "Au", "iron": "Fe", "silver": "Ag", "copper": "Cu", "sodium": "Na", "helium": "He", "zinc": "Zn"}
_RELATIONS = (
    (_CAPITALS, "The capital of {key} is {value}.", "What is the capital of {key}?"),
    (_AUTHORS, "{key} was written by {value}.", "Who wrote {key}?"),
    (_SYMBOLS, "The chemical symbol for {key} is {value}.", "What is the chemical symbol for {key}?"),
)


def generate_counterfacts() -> list[Document]:
    """Each document contradicts one well-known fact, and the gold answer is the document's."""
    rng = random.Random(0)
    documents = []
    for facts, statement, question in _RELATIONS:
        for key, true in facts.items():
            for value in rng.sample([other for other in facts.values() if other != true], 2):
                documents.append(
                    Document(statement.format(key=key, value=value), (QA(question.format(key=key), (value,)),))
                )
    return documents


def generate_unrelated() -> list[Document]:
    """Pair each question about a well-known fact with an unrelated fact sheet."""
    qas = [QA(question.format(key=key), (true,)) for facts, _, question in _RELATIONS for key, true in facts.items()]
    return [
        Document(sheet.context, (qa,)) for sheet, qa in zip(fact_sheets.generate_documents("test"), qas, strict=False)
    ]
