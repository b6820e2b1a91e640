from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import torch

from ctx_to_lora import Adapter
from ctx_to_lora.serve.adapter_store import AdapterStore
from ctx_to_lora.serve.config import Limits
from tests.hypernet.pointer.models import create_pointer_model
from tests.serve.servers import DOCUMENTS, QUESTION, run_server
from tests.tiny_tokenizers import TEXT


def test_concurrent_requests_to_pointer_adapters_get_the_librarys_answers(llama, tmp_path):
    model = create_pointer_model(llama)
    model.hypernet.constant_ids[:] = -1  # no stop token, or an untrained pointer would end every answer at once
    texts = [*DOCUMENTS[:2], TEXT * 2]
    sources = [*map(model.build_index, texts), model.internalize(DOCUMENTS[2]), None]
    expected = [model.generate(QUESTION, source, max_new_tokens=6) for source in sources]
    assert len(set(expected)) == len(expected)
    assert model.generate([QUESTION] * len(sources), sources, max_new_tokens=6) == expected
    with run_server(model, tmp_path) as server, ThreadPoolExecutor(len(sources)) as clients:
        model_ids = [*map(server.add, texts), server.add(DOCUMENTS[2], retrieval=False), "base"]
        actual = clients.map(lambda model_id: server.generate_texts(model_id, temperature=0)[0], model_ids)
        assert [text.strip() for text in actual] == [text.strip() for text in expected]


def test_stored_adapters_share_their_equal_factors_and_keep_their_values(llama, tmp_path):
    model = create_pointer_model(llama)
    adapters = model.internalize(DOCUMENTS[:2])
    name = model.hypernet.targets[0]
    a, b = adapters[0].weights[name]
    adapters.append(replace(adapters[0], weights={**adapters[0].weights, name: (a, b + 1)}))
    shared_keys = model.hypernet.list_shared_factors()
    with closing(AdapterStore(tmp_path, model.base, Limits(), shared_keys=shared_keys)) as store:
        ids = [store.add_adapter(adapter, None, 1).id for adapter in adapters]
        loaded = list(map(store.load_adapter, ids))
    for document_id, adapter in zip(ids, loaded, strict=True):
        expected = Adapter.from_pretrained(tmp_path / document_id).weights
        torch.testing.assert_close(adapter.weights, expected, atol=0, rtol=0)
    assert [adapter.nbytes for adapter in loaded] == [adapter.nbytes for adapter in adapters]
