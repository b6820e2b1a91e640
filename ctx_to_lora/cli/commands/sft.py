"""`ctx-to-lora sft`."""

from pathlib import Path
from typing import Any

from ctx_to_lora.cli.run_directory import get_published_path, is_main_process
from ctx_to_lora.cli.schemas import SftJobConfig
from ctx_to_lora.cli.training import load_base, run_training
from ctx_to_lora.cli.validation_data import split_validation_corpus
from ctx_to_lora.data import ChatFormat, prepare
from ctx_to_lora.errors import require
from ctx_to_lora.train.sft import SftObjective


def run_command(job: SftJobConfig) -> dict[str, Any]:
    require(job.data.train, "Name the chats or QAs with data.train=FILE.")
    for key in ("live_teacher", "filler", "join_share", "unrelated"):
        require(not getattr(job.train, key), f"train.{key} is for `train`. Leave it unset.")
    require(job.train.average == "token", "In sft every token has equal weight. Leave train.average unset.")
    chat = ChatFormat.from_data_config(job.model.name, job.data)
    corpus, held_out = split_validation_corpus(job, prepare(job.data, chat, need_ctx_ids=False), chat)
    objective = SftObjective(load_base(job, corpus), job.lora, job.train)
    directory = job.out / "adapter"
    packs = held_out.packs(job.packing) if held_out and is_main_process() else None
    before = packs and objective.compute_mean_loss(packs)

    def save_adapter(directory: Path) -> None:
        objective.to_adapter(chat.template.source).save_pretrained(directory, overwrite=True)

    validate = (lambda: {"loss": objective.compute_mean_loss(packs)}) if packs else None
    with run_training(job, objective, corpus, save_adapter, directory.name, validate) as result:
        if not is_main_process():
            return result
        print("Loss {mean_loss:.3f} after {step} steps, at {samples_per_s:.1f} samples/s.".format(**result["train"]))
        if packs:
            result |= {"base_held_out_loss": before, "held_out_loss": objective.compute_mean_loss(packs)}
            result["objective"] = result["held_out_loss"]
            print("Held-out loss {held_out_loss:.3f}; the base's is {base_held_out_loss:.3f}.".format(**result))
    print(f"PEFT adapter: {get_published_path(directory)}")
    return result
