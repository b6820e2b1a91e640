"""`ctx-to-lora train`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ctx_to_lora.cli.commands.eval import read_eval_data, report_evaluation
from ctx_to_lora.cli.run_directory import get_published_path, is_main_process
from ctx_to_lora.cli.schemas import HypernetJobConfig
from ctx_to_lora.cli.training import load_base, run_training
from ctx_to_lora.cli.validation_data import split_validation_documents
from ctx_to_lora.cli.validation_packs import pack_document
from ctx_to_lora.context_model import ContextModel, load_chat_formats
from ctx_to_lora.data import ChatFormat, prepare
from ctx_to_lora.errors import require
from ctx_to_lora.eval.contamination import count_seen, record_training
from ctx_to_lora.eval.evaluation import evaluate
from ctx_to_lora.eval.sampling import sample_documents
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.hypernet.contract import Hypernet
from ctx_to_lora.model.base import Base
from ctx_to_lora.train.auxiliary_texts import AuxiliaryTexts
from ctx_to_lora.train.factory import create_objective, get_objective_class

VALIDATION_METRICS = ("loss", "f1", "exact_match")


def run_command(job: HypernetJobConfig) -> dict[str, Any]:
    require(job.data.train, "Name the training data with data.train=FILE, or try experiment=demo.")
    encoder = job.hypernet.encoder
    require(
        job.data.ctx_tokenizer in (None, encoder or job.model.name) and not job.data.ctx_tokenizer_kwargs,
        "In training, documents are tokenized as the model that reads them does. Leave data.ctx_tokenizer and "
        "data.ctx_tokenizer_kwargs unset, and name that model with hypernet.encoder.",
    )
    require(
        not job.train.live_teacher or not (encoder or job.data.use_kl_loss or job.data.is_pretrain),
        "train.live_teacher does not go with hypernet.encoder, data.use_kl_loss or data.is_pretrain. Turn one off.",
    )
    get_objective_class(job.hypernet).validate_settings(job.train, job.data)
    start = Checkpoint.open(job.checkpoint) if job.checkpoint else None
    chat, context_chat = _load_job_chat_formats(job, start)
    eval_documents = read_eval_data(job, chat) if job.data.eval else []
    if eval_documents:
        sample_documents(eval_documents, job.eval)  # raises now, not after training, if `eval` names a missing column
    texts = AuxiliaryTexts.read(job.train, job.data.root)
    corpus = prepare(job.data, chat, context_chat=context_chat, max_chunk_tokens=job.hypernet.max_chunk_tokens)
    corpus, held_out = split_validation_documents(job, corpus, eval_documents)

    base = load_base(job, corpus)
    model = ContextModel(_load_hypernet(job, base, start), chat, context_chat)
    objective = create_objective(model, job.train, texts)
    directory = job.out / checkpoint.RUN_SUBFOLDER

    def save_checkpoint(directory: Path) -> None:
        model.save_pretrained(directory, overwrite=True)
        record_training(corpus, directory, start.directory if start else None)

    without_columns = replace(job.eval, paragraphs=[], articles=None, group_by=[])  # a corpus stores none

    def run_validation() -> dict[str, float]:
        config = replace(without_columns, conditions=["adapter"], loss=objective.validates_on_base_loss)
        scores = evaluate(model, held_out, config).scores()["adapter"]
        if not objective.validates_on_base_loss:
            scores["loss"] = objective.compute_mean_loss([pack_document(model, each) for each in held_out if each.qas])
        return {name: scores[name] for name in VALIDATION_METRICS}

    has_questions = any(document.qas for document in held_out)
    with run_training(
        job, objective, corpus, save_checkpoint, directory.name, run_validation if has_questions else None
    ) as result:
        if not is_main_process():
            return result
        count_seen([*held_out, *eval_documents], directory)
        for name, documents, config in (("validation", held_out, without_columns), ("eval", eval_documents, job.eval)):
            if any(document.qas for document in documents):
                evaluation = evaluate(model, documents, config)
                result[name] = report_evaluation(
                    name, evaluation, documents, job, examples=name == "eval" or not eval_documents
                )
        if "adapter" in result.get("validation", ()):  # never the evaluation data: a sweeper would tune on it
            result["objective"] = result["validation"]["adapter"]["f1"]

    print(f"\nCheckpoint: {get_published_path(directory)}")
    if unseen := eval_documents or held_out:
        model.internalize(unseen[0].context).save_pretrained(job.out / "adapter", overwrite=True)
        print(f"PEFT adapter of the first document above: {get_published_path(job.out / 'adapter')}")
    else:
        print("It was not scored, since no document was held out (at most a tenth are) and data.eval is not set.")
    return result


def _load_job_chat_formats(job: HypernetJobConfig, start: Checkpoint | None) -> tuple[ChatFormat, ChatFormat]:
    """Return the chat formats for QAs and for documents: those of `start`, except for what `job.data` overrides."""
    encoder = job.hypernet.encoder
    chat = ChatFormat.from_data_config(job.model.name, job.data)
    if start is None:
        return chat, ChatFormat.from_pretrained(encoder) if encoder else chat
    stored_chat, context_chat = load_chat_formats(start, job.model.name, encoder or job.model.name)
    if not job.data.chat_template:
        chat = ChatFormat.from_settings(job.model.name, chat.settings | {"template": stored_chat.template.source})
    return chat, context_chat or chat


def _load_hypernet(job: HypernetJobConfig, base: Base, start: Checkpoint | None) -> Hypernet:
    """A new hypernetwork, or that of `start` with the job's tunable settings."""
    if start is None:
        return checkpoint.build(job.hypernet, base)
    return replace(start, config=job.hypernet).load(base, job.hypernet.encoder)
