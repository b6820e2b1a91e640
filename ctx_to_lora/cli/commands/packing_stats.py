"""`ctx-to-lora packing-stats`."""

from dataclasses import replace
from typing import Any

from ctx_to_lora.cli.run_directory import get_published_path, is_main_process
from ctx_to_lora.cli.schemas import HypernetJobConfig
from ctx_to_lora.data import ChatFormat, packing_stats, prepare
from ctx_to_lora.data.readers.reading import has_contexts
from ctx_to_lora.files import write_atomically, write_text

SHOWN_QAS = 3
SHOWN_CHARACTERS = 400


def run_command(job: HypernetJobConfig) -> dict[str, Any]:
    data = replace(job.data, ctx_tokenizer=job.data.ctx_tokenizer or job.hypernet.encoder)
    data.list_datasets()  # a missing data.train is refused before any download
    chat = ChatFormat.from_data_config(job.model.name, data)
    corpus = prepare(data, chat, max_chunk_tokens=job.hypernet.max_chunk_tokens, need_ctx_ids=has_contexts(data))
    if not is_main_process():  # other ranks only prepare their shards
        return {}
    stats = packing_stats(corpus, job.packing, seed=job.seed)
    with write_atomically(job.out / "lengths.png") as temporary_path:
        stats.plot(temporary_path)
    write_text(job.out / "pack.txt", stats.pack_text() + "\n")

    if not stats.context_tokens:
        print("The data has no context column, so these are the masks and the lengths for `sft`.")
    half = SHOWN_CHARACTERS // 2
    for line in stats.pack_text(max_qas=SHOWN_QAS).splitlines():
        print(line if len(line) <= SHOWN_CHARACTERS else f"{line[:half]} ... {line[-half:]}")
    directory = get_published_path(job.out)
    print(f"\n{stats}\n\nThe whole pack: {directory / 'pack.txt'}\nLength histograms: {directory / 'lengths.png'}")
    return stats.to_dict()
