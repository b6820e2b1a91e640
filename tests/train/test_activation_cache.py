import numpy as np
import torch

from ctx_to_lora.train.activation_cache import ActivationCache


def fetch_activations(cache, keys):
    """Returns the keys that had to be computed."""
    computed = []

    def compute_activations(indices):
        computed.extend(keys[index] for index in indices)
        return [torch.full((1, 10_000), float(keys[index])) for index in indices]

    assert (
        cache.get_activations("kind", [[np.array([key])] for key in keys], compute_activations)[:, 0].tolist() == keys
    )
    return computed


def measure_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("kind-*"))


def test_only_new_items_are_computed_even_by_another_run(tmp_path):
    assert fetch_activations(ActivationCache(tmp_path, "a", 1e9), [1, 2]) == [1, 2]
    assert fetch_activations(ActivationCache(tmp_path, "a", 1e9), [3, 2, 1]) == [3]
    assert fetch_activations(ActivationCache(tmp_path, "b", 1e9), [1]) == [1]


def test_the_size_limit_holds_and_caches_of_other_settings_are_evicted(tmp_path):
    for setting in "ab":
        cache = ActivationCache(tmp_path, setting, 130_000)
        for key in range(6):
            fetch_activations(cache, [key])
            assert measure_directory_bytes(tmp_path) <= 130_000
        assert fetch_activations(cache, list(range(6))) == [3, 4, 5]


def test_a_foreign_directory_is_not_evicted(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/weights").write_bytes(bytes(200_000))
    fetch_activations(ActivationCache(tmp_path, "a", 130_000), [1])
    assert (tmp_path / "mine/weights").exists()


def test_a_damaged_entry_is_computed_again(tmp_path):
    cache = ActivationCache(tmp_path, "a", 1e9)
    fetch_activations(cache, [1])
    next(tmp_path.rglob("kind-*")).write_bytes(b"cut short")
    assert (fetch_activations(cache, [1]), fetch_activations(cache, [1])) == ([1], [])
