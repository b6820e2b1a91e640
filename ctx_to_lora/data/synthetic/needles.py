"""Facts about named people, alone or hidden in filler. No value occurs in two splits; the names are the same in all."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.data.synthetic.fact_sheets import SPLIT_DOCUMENTS, assign_split, generate_name
from ctx_to_lora.errors import require

REPEATED_FILLER = "The road is long. The day is warm. The river runs by. We walk on, and then we rest."
NAMES = """
    Adam Alan Alice Amy Andrew Anna Arthur Barbara Ben Brian Carl Carol Charles Chris Daniel David Edward Elizabeth
    Emily Emma Eric Frank Fred George Grace Harry Helen Henry Isaac Jack James Jane Jason John Joseph Julia Karen Kate
    Kevin Laura Leo Linda Lisa Louis Lucy Maria Mark Martin Mary Michael Nancy Oliver Paul Peter Rachel Richard Robert
    Ruth Sam Sarah Simon Susan Thomas Walter
""".split()
WORDS = """
    anchor apple arrow autumn badge bag balloon bamboo banana barn barrel basket beach bean bear bed bell belt bench
    berry bicycle bird blanket boat bone book boot bottle bowl box branch bread brick bridge brush bucket butter button
    cabin cable cake camera camp candle canoe canyon carpet carrot castle cat cave chain chair chalk cheese cherry
    chicken circle clay cliff clock cloud coal coat coffee coin comet coral corn cotton cow crab crown crystal cup
    desert desk diamond dog door dragon drum duck dust egg engine farm feather fence fern field fire fish flag flame
    flower fog forest fork fountain frog garden garlic gate ghost ginger glass globe goat grape grass guitar hammer hat
    hill honey hook horse ice ink iron island jacket jar jungle king kitchen knife ladder lake lamp leaf leather lemon
    letter lily magnet map maple marble mask meadow milk mint mirror monkey moon moss mountain mouse mud nail nest
    ocean olive onion orange oven paint palace palm paper peach pearl pencil pepper piano pig pillow pine pipe planet
    plate pocket pond potato pumpkin puzzle queen radio rain ribbon rice ring robot rock rocket roof rope rose salt
    sand school shadow shark sheep shell shield ship shirt shoe silk smoke snake snow soap soup spider spoon star steam
    steel stone storm sugar summer sword table tea temple tent thunder tomato tooth tower train tree truck tunnel
    turtle valley village violin wagon wall wave whale wheat wheel window winter wire wood wool
""".split()
PSEUDOWORD_SHARE = 0.6  # of the training words, since such a short list would be memorized
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


class Needle(NamedTuple):
    statement: str
    qa: QA


def generate_needle(rng: random.Random, split: str, kind: str = "number", name: str | None = None) -> Needle:
    """Generate a person's secret of `kind` "number" (four digits) or "word"."""
    name = name or rng.choice(NAMES)
    is_pseudoword = kind == "word" and split == "train" and rng.random() < PSEUDOWORD_SHARE
    while assign_split(value := generate_name(rng).lower() if is_pseudoword else _generate_secret(rng, kind)) != split:
        pass
    noun = "passcode" if kind == "number" else "password"
    return Needle(f"The {noun} of {name} is {value}.", QA(f"What is the {noun} of {name}?", (value,)))


def _generate_secret(rng: random.Random, kind: str) -> str:
    return str(rng.randint(1000, 9999)) if kind == "number" else rng.choice(WORDS)


def insert_sentence(text: str, sentence: str, depth: float) -> str:
    """Insert `sentence` at the sentence boundary nearest to the fraction `depth` of `text`'s length."""
    offsets = [0, *(end.end() for end in _SENTENCE_END.finditer(text)), len(text)]
    offset = min(offsets, key=lambda offset: abs(offset - depth * len(text)))
    return f"{text[:offset].rstrip()} {sentence} {text[offset:]}".strip()


def generate_documents(
    split: str, counts: Sequence[int], kind: str = "number", filler: Sequence[str] = (), size: int | None = None
) -> list[Document]:
    """Generate documents: one of the `filler` texts, with a number of needles sampled from `counts`.

    The needles of a document are about different people, and are inserted at random positions.
    """
    require(0 < min(counts) <= max(counts) <= len(NAMES), f"A document can hold from 1 to {len(NAMES)} needles.")
    rng = random.Random(f"{split} {kind}")
    documents = []
    for _ in range(size or SPLIT_DOCUMENTS[split]):
        needles = [generate_needle(rng, split, kind, name) for name in rng.sample(NAMES, rng.choice(counts))]
        text = rng.choice(filler) if filler else ""
        for each in needles:
            text = insert_sentence(text, each.statement, rng.random())
        documents.append(Document(text, tuple(each.qa for each in needles)))
    return documents
