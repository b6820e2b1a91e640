"""How often llama-server gives the library's greedy answer from exported files, character for character.

    python experiments/studies/export_agreement.py CHECKPOINT DATA [--documents 20] [--quant q8_0 f16]

Each document's adapter is served merged, and as a separate LoRA on the base. The base alone is the control.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ctx_to_lora import ContextModel
from ctx_to_lora.data import read_documents
from ctx_to_lora.eval.bootstrap import compute_interval
from ctx_to_lora.eval.metrics import compute_f1
from ctx_to_lora.export import export, export_base
from ctx_to_lora.export.llama_server import run_llama_server
from ctx_to_lora.openai_client import Endpoint

MAX_NEW_TOKENS = 16


def query_server(model: ContextModel, questions: Sequence[str], gguf: Path, lora: Path | None = None) -> list[str]:
    """The server's answers. It must also turn each question into the library's token ids."""
    flags = ["--threads", str(torch.get_num_threads()), "--parallel", "1", "--ctx-size", "512", "--no-warmup"]
    flags += ["--fit", "off"]
    answers = []
    with run_llama_server(gguf, *flags, lora=lora) as url, Endpoint(url) as endpoint:
        for question, ids in zip(questions, model.chat.encode_prompts(questions), strict=True):
            messages = [{"role": "user", "content": question}]
            reply = endpoint.complete_chat(messages, temperature=0, max_tokens=MAX_NEW_TOKENS)
            assert reply.prompt_tokens == len(ids), question
            answers.append(reply.text.strip())
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="QA data that the checkpoint was not trained on")
    parser.add_argument("--documents", type=int, default=20, help="how many to draw from it")
    parser.add_argument("--min-questions", type=int, default=1, help="draw only documents with this many")
    parser.add_argument("--quant", nargs="+", default=["q8_0"])
    arguments = parser.parse_args()

    model = ContextModel.from_pretrained(arguments.checkpoint, device="cpu")
    pool = [document for document in read_documents(arguments.data) if len(document.qas) >= arguments.min_questions]
    documents = random.Random(0).sample(pool, arguments.documents)
    questions = [[qa.question for qa in document.qas] for document in documents]
    answers: dict[str, list[str]] = defaultdict(list)
    errors: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        merged = Path(scratch, "merged.gguf")
        lora_path = Path(scratch, "adapter.gguf")
        bases = {quant: Path(scratch, f"{quant}.gguf") for quant in arguments.quant}
        for quant, path in bases.items():
            export_base(model.base.identity.name, path, quant=quant)
        for document, document_questions in zip(tqdm(documents, unit="document"), questions, strict=True):
            adapter = model.internalize(document.context)
            answers["library, float32"] += model.generate(document_questions, adapter, max_new_tokens=MAX_NEW_TOKENS)
            export(adapter, lora_path, to="gguf-adapter", overwrite=True)
            for quant, base in bases.items():
                errors[quant].append(export(adapter, merged, to="gguf", quant=quant, overwrite=True).error)
                answers[f"merged, {quant}"] += query_server(model, document_questions, merged)
                answers[f"adapter on {quant} base"] += query_server(model, document_questions, base, lora_path)
        answers[f"no adapter, {quant}"] = query_server(
            model, [q for document_questions in questions for q in document_questions], base
        )

    golds = [qa.answers for document in documents for qa in document.qas]
    document_of = [index for index, document_questions in enumerate(questions) for _ in document_questions]
    print(f"{len(golds)} questions on {len(documents)} documents")
    for form, given in answers.items():
        same = [a == b for a, b in zip(given, answers["library, float32"], strict=True)]
        low, high = compute_interval(same, document_of)
        score = np.mean(list(map(compute_f1, given, golds)))
        print(f"{form:24} same answer {sum(same):4} = {np.mean(same):6.1%} ({low:.1%} to {high:.1%})   F1 {score:.3f}")
        if not form.startswith("no adapter"):
            for row in np.flatnonzero(np.logical_not(same)):
                print(f"    document {document_of[row]}: {given[row]!r} for {answers['library, float32'][row]!r}")
    for quant, quant_errors in errors.items():
        print(f"Merging at {quant} changed at most {max(quant_errors):.2%} of an adapter.")


if __name__ == "__main__":
    main()
