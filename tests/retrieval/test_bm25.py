import random

import bm25s
import numpy as np
import pytest

from ctx_to_lora.retrieval.bm25 import Bm25Index


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_those_of_bm25s(seed):
    rng = random.Random(seed)
    vocabulary = [f"词{index}" for index in range(40)]
    units = [rng.choices(vocabulary[:30], k=rng.randint(1, 25)) for _ in range(20)]
    reference = bm25s.BM25(k1=0.9, b=0.6)
    reference.index(units, show_progress=False)
    query = rng.sample(vocabulary, 8)
    np.testing.assert_allclose(
        Bm25Index(units, 0.9, 0.6).score_terms(query * 2), reference.get_scores(query), rtol=1e-5
    )


@pytest.mark.parametrize("query", [[], ["word"]])
def test_units_without_terms_score_zero(query):
    assert Bm25Index([[], []], 0.9, 0.6).score_terms(query).tolist() == [0, 0]
