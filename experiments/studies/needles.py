"""A needle in a haystack of natural text: write the training data, then measure recall by depth and length.

    python experiments/studies/needles.py write --text train.jsonl more.jsonl --out runs/needle_data
    ctx-to-lora train experiment=needles data.train=runs/needle_data/train.jsonl \
        train.filler=runs/needle_data/filler.jsonl out=runs/needles
    python experiments/studies/needles.py recall runs/needles --text train.jsonl more.jsonl --out runs/recall

Give every part the same `--text`. A random `--training-texts` of its documents are for training; the rest are filler.
"""

import argparse
import json
import random
import resource
from pathlib import Path

from ctx_to_lora import ContextModel
from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data.readers.reading import read_contexts
from ctx_to_lora.data.synthetic import needles
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.eval import needle_recall, plot_grid
from ctx_to_lora.eval.cost import measure_seconds

LENGTHS = [2**10, 2**13, 2**15, 2**17, 2**20]
HOST_CHARACTERS = 300  # of the text around the needles of a training document


def write_data(texts: list[str], arguments: argparse.Namespace) -> None:
    hosts = [piece for text in texts for piece in cut_text(text, HOST_CHARACTERS, len)]
    documents = needles.generate_documents("train", [1, 1, 2], filler=hosts, size=arguments.documents)
    qas = [
        {"context": d.context, "qas": [{"question": q.question, "answers": q.answers} for q in d.qas]}
        for d in documents
    ]
    for name, rows in {"train": qas, "filler": [{"context": text} for text in texts]}.items():
        (arguments.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure_recall(model: ContextModel, haystack: str, arguments: argparse.Namespace) -> None:
    rows = needle_recall(model, haystack, arguments.lengths, split=arguments.split)
    rows.to_csv(arguments.out / "needles.csv", index=False)
    print(100 * rows.groupby("tokens")[["found", "found_without"]].mean())
    grid = 100 * rows.pivot_table("found", "depth", "tokens")
    plot_grid(grid, "Needles recalled, %", (0, 100)).savefig(arguments.out / "needles.png")


def measure_long_documents(model: ContextModel, haystack: str, tokens: int) -> None:
    """Time `internalize` on a document of `tokens // 16` tokens, and then on one of `tokens`."""
    ids = model.chat.encoder.encode([haystack[: 8 * tokens]]).values
    needle = needles.generate_needle(random.Random(0), "test")
    for length in (tokens // 16, tokens):
        text = needles.insert_sentence(model.chat.decode(ids[:length]), needle.statement, 0.5)
        adapter, seconds = measure_seconds(lambda text=text: model.internalize(text))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        answer = model.generate(needle.qa.question, adapter, max_new_tokens=8)
        print(f"{length:,} tokens: {seconds:.1f} s, the process's peak {peak:.2f} GB; {needle.statement} {answer!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["write", "recall", "whole"])
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--text", nargs="+", required=True, help="data whose contexts are natural text")
    parser.add_argument("--out", type=Path, default=Path("runs/recall"))
    parser.add_argument("--training-texts", type=int, default=500)
    parser.add_argument("--documents", type=int, default=2000, help="how many to write")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=LENGTHS, help="haystack lengths in tokens; `whole` uses the last"
    )
    parser.add_argument("--split", default="test", help="the split of the needles' values")
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.out.mkdir(parents=True, exist_ok=True)
    texts = [text for source in arguments.text for text in read_contexts(source)]
    random.Random(0).shuffle(texts)
    if arguments.part == "write":
        return write_data(texts[: arguments.training_texts], arguments)
    model = ContextModel.from_pretrained(arguments.checkpoint, dtype="auto")
    haystack = "\n\n".join(texts[arguments.training_texts :])
    if arguments.part == "whole":
        return measure_long_documents(model, haystack, arguments.lengths[-1])
    return measure_recall(model, haystack, arguments)


if __name__ == "__main__":
    main()
