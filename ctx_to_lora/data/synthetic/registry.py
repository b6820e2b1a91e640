"""The datasets named `generated/...`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ctx_to_lora.data.records import Document
from ctx_to_lora.data.synthetic import fact_sheets, needles, probes
from ctx_to_lora.errors import CtxToLoraError, require_choice

_NAME = re.compile(r"generated/(?P<set>\w+)(?::(?P<minimum>\d+)(?:-(?P<maximum>\d+))?)?")


@lru_cache(maxsize=8)  # a job reads its data more than once
def generate_dataset(source: str, split: str) -> Sequence[Document]:
    """Generate `source`. `needles` and `facts` take a count or range per document, as in `generated/facts:1-48`."""
    name = _NAME.fullmatch(source)
    require_choice(f"The split of {source}", split, fact_sheets.SPLIT_DOCUMENTS)
    match name and (name["set"], name["minimum"]):
        case "fact_sheets", None:
            return fact_sheets.generate_documents(split)
        case "counterfacts", None:
            return probes.generate_counterfacts()
        case "unrelated", None:
            return probes.generate_unrelated()
        case "needles" | "facts" as kind, minimum:
            assert name
            counts = sorted({int(minimum or 1), *range(int(minimum or 1), min(int(name["maximum"] or 0), 1000) + 1)})
            if kind == "facts":
                return needles.generate_documents(split, counts, "word")
            return needles.generate_documents(split, counts, "number", [" ".join([needles.REPEATED_FILLER] * 6)])
    raise CtxToLoraError(f"There is no {source}. Choose fact_sheets, needles, facts, counterfacts or unrelated.")
