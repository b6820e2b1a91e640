"""How well the base still follows instructions while the adapter of an irrelevant document is attached.

python experiments/studies/chat_ability.py smollm2-135m-squad chats.json documents.jsonl
"""

import argparse
from dataclasses import replace
from itertools import cycle

from ctx_to_lora import ContextModel
from ctx_to_lora.data import read_documents
from ctx_to_lora.data.readers.reading import read_qas
from ctx_to_lora.eval import EvalConfig, evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("chats", help="instructions with reference answers, none of them trained on")
    parser.add_argument("documents", help="QA data; each instruction gets one of its documents")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    pairs = zip(read_qas(arguments.chats), cycle(read_documents(arguments.documents)))
    config = EvalConfig(conditions=["adapter", "no_adapter"], max_new_tokens=arguments.max_new_tokens)
    model = ContextModel.from_pretrained(arguments.checkpoint, dtype="auto")
    evaluation = evaluate(model, [replace(document, qas=(qa,)) for qa, document in pairs], config)
    for row in evaluation.questions[:10]:
        print(row.question, *(f"  {name:<12}{answer!r}" for name, answer in row.answers.items()), sep="\n")
    print(evaluation)


if __name__ == "__main__":
    main()
