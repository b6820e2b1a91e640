"""How often retrieval ranks a question's own paragraph first among all the paragraphs of its article.

    python experiments/studies/retrieval_accuracy.py squad_train.jsonl

Each line of the file has a `title`, a `context` and `qas`. One article in ten is used to fit the weights of the
ranker's features, and another one in ten is used to measure the weights that the library has. It needs no model.
"""

import argparse
import random
from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from ctx_to_lora.eval.retrieval import retrieve_chunks
from ctx_to_lora.formatting import format_table
from ctx_to_lora.retrieval.ranking import FEATURE_WEIGHTS, PassageRanker
from ctx_to_lora.retrieval.splitting import Passage

ARTICLE_STRIDE = 10


def index_article(article: pd.DataFrame) -> tuple[PassageRanker, list[tuple[str, int]]]:
    """Return the article's ranker, and each question with the index of its paragraph."""
    questions = [(qa["question"], index) for index, qas in enumerate(article.qas) for qa in qas]
    return PassageRanker([Passage(context, 0) for context in article.context]), questions


def fit_weights(articles: list[pd.DataFrame]) -> dict[str, float]:
    """Softmax regression over each article's paragraphs."""
    batches = []
    for article in tqdm(articles, desc="Fitting", leave=False):
        ranker, questions = index_article(article)
        features = np.stack([ranker.compute_features(question) for question, _ in questions])
        batches.append((torch.tensor(features), torch.tensor([index for _, index in questions])))
    weights = torch.zeros(len(FEATURE_WEIGHTS), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = sum(torch.nn.functional.cross_entropy(features @ weights, targets) for features, targets in batches)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return {name: round(weight, 2) for name, weight in zip(FEATURE_WEIGHTS, weights.tolist(), strict=True)}


def measure_accuracy(articles: list[pd.DataFrame]) -> dict[str, list[bool]]:
    rng = random.Random(0)
    hits = defaultdict(list)
    for article in tqdm(articles, desc="Measuring", leave=False):
        ranker, questions = index_article(article)
        contexts = list(article.context)
        baseline = retrieve_chunks(contexts, [question for question, _ in questions], 1)
        for (question, index), context in zip(questions, baseline, strict=True):
            hits["BM25 on words"].append(context == contexts[index])
            same = [other for other, other_index in questions if other_index == index and other != question]
            different = [other for other, other_index in questions if other_index != index]
            histories = {
                "Ours": [],
                "Ours, after a question on the same paragraph": rng.sample(same, min(1, len(same))),
                "Ours, after a question on another paragraph": rng.sample(different, min(1, len(different))),
            }
            for name, history in histories.items():
                hits[name].append(ranker.compute_probabilities([*history, question]).argmax() == index)
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    articles = [rows for _, rows in pd.read_json(parser.parse_args().data, lines=True).groupby("title", sort=False)]
    print("Fitted weights:", fit_weights(articles[::ARTICLE_STRIDE]))
    print("The library's: ", FEATURE_WEIGHTS)
    held_out = articles[ARTICLE_STRIDE // 2 :: ARTICLE_STRIDE]
    hits = measure_accuracy(held_out)
    print(
        f"{len(hits['Ours']):,} questions, {len(held_out)} articles of {np.mean([*map(len, held_out)]):.0f} paragraphs"
    )
    print(
        format_table(["Ranker", "Top-1 accuracy"], [[name, f"{np.mean(values):.1%}"] for name, values in hits.items()])
    )
