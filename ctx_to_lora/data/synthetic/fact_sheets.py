"""Generated fact sheets about fictional projects: a task that a hypernetwork learns in minutes.

No value or invented name occurs in two splits, so a correct answer about a test document can only have come from that
document.
"""

import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.errors import require_choice

SPLIT_DOCUMENTS = {"train": 4000, "validation": 100, "test": 100}

_ONSETS = [*"bcdfghjklmnprstvwz", "br", "dr", "gr", "st", "tr"]
_VOWELS = "aeiou"
_ENDINGS = [*"nrlsxm", "th", "ck", "nd", "rt"]
_COLOURS = "amber azure black bronze copper crimson golden green grey ivory purple scarlet silver white".split()
_ANIMALS = "badger beaver crane dolphin eagle falcon fox lion otter owl panda rabbit salmon tiger wolf".split()
_MONTHS = "January February March April May June July August September October November December".split()


def generate_name(rng: random.Random) -> str:
    parts = (_ONSETS, _VOWELS, _ONSETS, _VOWELS, _ENDINGS)
    return "".join(rng.choice(options) for options in parts).capitalize()


def _make_name_generator(*kinds: str) -> Callable[[random.Random], str]:
    return lambda rng: f"{generate_name(rng)} {rng.choice(kinds)}"


class _Fact(NamedTuple):
    value: Callable[[random.Random], str]
    statements: tuple[str, ...]
    questions: tuple[str, ...]


_FACTS = (
    _Fact(
        _make_name_generator("Labs", "Systems", "Partners", "Works", "Group"),
        ("The project is run by {}.", "{} leads the work.", "Day-to-day management falls to {}."),
        ("Who runs the project?", "Which company leads the work?", "Who is in charge?"),
    ),
    _Fact(
        _make_name_generator("Valley", "Harbor", "Springs", "Ridge", "Island"),
        ("The team is based in {}.", "Its office is located in {}.", "{} is home to the main site."),
        ("Where is the team based?", "Where is the office?", "What is the location of the main site?"),
    ),
    _Fact(
        _make_name_generator("Foundation", "Trust", "Bank", "Fund", "Council"),
        ("The budget was approved by {}.", "Funding comes from {}.", "{} pays for all of it."),
        ("Who approved the budget?", "Where does the funding come from?", "Who pays for the project?"),
    ),
    _Fact(
        lambda rng: f"{rng.choice(_COLOURS)} {rng.choice(_ANIMALS)}",
        ("The mascot is the {}.", "Staff chose the {} as their emblem.", "The logo shows the {}."),
        ("What is the mascot?", "What does the logo show?", "Which emblem did the staff choose?"),
    ),
    _Fact(
        lambda rng: f"{rng.choice(_MONTHS)} {rng.randint(1, 28)}",
        ("The launch is planned for {}.", "Everything is due on {}.", "{} is the deadline."),
        ("When is the launch?", "What is the deadline?", "On what date is everything due?"),
    ),
    _Fact(
        lambda rng: "".join(rng.sample("123456789", 4)),
        ("The access code is {}.", "Type {} to open the door.", "Visitors get in with the number {}."),
        ("What is the access code?", "Which number opens the door?", "What code do visitors need?"),
    ),
)
_FILLERS = (
    "Progress is reviewed every week.",
    "The plan may still change.",
    "Most meetings are held online.",
    "Please keep this sheet up to date.",
    "A longer report will follow.",
    "Nothing else has been decided yet.",
    "The first results look promising.",
    "Older notes are in the archive.",
)


def assign_split(value: str) -> str:
    """Return the only split in which `value` may occur. For an invented name, the word after it is ignored."""
    first = value.split()[0]
    key = value if first in _COLOURS or first in _MONTHS else first
    return ("validation", "test", "train", "train", "train")[zlib.crc32(key.encode()) % 5]


def generate_documents(split: str) -> list[Document]:
    """Generate the documents of `split` deterministically. Each states six facts and has one question per fact."""
    require_choice("The split of generated/fact_sheets", split, SPLIT_DOCUMENTS)
    rng = random.Random(split)
    return [_generate_document(rng, split) for _ in range(SPLIT_DOCUMENTS[split])]


def _generate_document(rng: random.Random, split: str) -> Document:
    sentences = rng.sample(_FILLERS, rng.randint(1, 3))
    qas = []
    for fact in _FACTS:
        while assign_split(value := fact.value(rng)) != split:
            pass
        sentences.append(rng.choice(fact.statements).format(value))
        qas.append(QA(rng.choice(fact.questions), (value,)))
    rng.shuffle(sentences)
    return Document(" ".join(sentences), tuple(qas))
