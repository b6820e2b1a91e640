"""The pointer hypernetwork's loss: a softmax over its candidates and the base's own prediction."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import ChatFormat, DataConfig, Pack
from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.pointer.network import CONSTANT_SLOTS, Candidates, PointerHypernet
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET, MAX_LOGIT
from ctx_to_lora.model.lora import Loras
from ctx_to_lora.model.loss import compute_token_losses
from ctx_to_lora.train.auxiliary_texts import AuxiliaryTexts
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.filler import draw_join_counts
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.objective import DocumentObjective, Loss, extract_chunks
from ctx_to_lora.train.pointer_targets import PointerTargets
from ctx_to_lora.train.regularization import UnrelatedRegularizer

log = logging.getLogger(__name__)

MIN_COPY_RATE = 0.5  # below it, `create`'s objective refuses the base
EXPECTED_COPY_RATE = 0.95  # below it, a warning is logged
SURVEYED_TOKENS = 20_000  # of answers, to choose the constant slots' tokens
IMPOSSIBLE = -1e4  # a logit whose exponential is zero
MARGIN = 2.0  # between the slots and the base's prediction, in either direction: a tie would give a blend of both
PRIORITY_WEIGHT = 0.2
OVERFLOW_WEIGHT = 0.1
UNRELATED_WEIGHT = 0.5


class DocumentView(NamedTuple):
    """A pack's candidates as each of its G documents' adapters would hold them."""

    candidates: Candidates
    is_visible: Tensor  # [G, columns]
    word_keys: Tensor  # [G, word size, rank]


class PointerObjective(DocumentObjective):
    """It scores every candidate, also those that an adapter would have no slot for.

    Cross-entropy on the adapted base's own logits would barely teach: they are linear in the pointer's probabilities.
    """

    name = PointerHypernet.objective
    validates_on_base_loss = False
    hypernet: PointerHypernet

    def __init__(
        self,
        hypernet: PointerHypernet,
        config: TrainConfig,
        chat: ChatFormat,
        unrelated: UnrelatedRegularizer | None = None,
        min_copy_rate: float = 0.0,
    ) -> None:
        super().__init__(hypernet, config, unrelated)
        self.chat = chat
        self.min_copy_rate = min_copy_rate
        self._copy_constant_ids()
        self.register_load_state_dict_post_hook(lambda objective, _: objective._copy_constant_ids())

    @classmethod
    def create(cls, model: ContextModel, config: TrainConfig, texts: AuxiliaryTexts) -> Self:
        hypernet = cast(PointerHypernet, model.hypernet)
        return cls(hypernet, config, model.chat, texts.create_regularizer(model, config), MIN_COPY_RATE)

    @classmethod
    def validate_settings(cls, config: TrainConfig, data: DataConfig) -> None:
        incompatible = {
            "train.live_teacher": config.live_teacher,
            "train.filler": config.filler,
            "data.use_kl_loss": data.use_kl_loss,
            "data.is_pretrain": data.is_pretrain,
        }
        for key, value in incompatible.items():
            require(
                not value,
                f"The pointer hypernetwork trains on the text of answers, and cannot take {key}. Leave it unset, or "
                "set hypernet=memory.",
            )

    def _copy_constant_ids(self) -> None:
        """Keep a copy on the host, so that a step reads nothing back from the device."""
        self._constant_ids: list[int] = self.hypernet.constant_ids.tolist()

    def start(self, packs: Iterable[Pack]) -> None:
        packs, surveyed = tee(map(Pack.numpy, packs))
        super().start(packs)
        self._check_copy_rate()
        if self.hypernet.constant_ids[0] < 0:
            ids = self._select_constant_ids(surveyed)
            self.hypernet.constant_ids[: len(ids)] = torch.tensor(ids)
        self._copy_constant_ids()

    def _check_copy_rate(self) -> None:
        """The loss does not include the output norm that limits a slot on Gemma, so it would fall regardless."""
        copy_rate = self.hypernet.copy_rate
        rank = self.hypernet.config.rank
        remedy = "a higher hypernet.rank, or " if rank < self.base.config.hidden_size else ""
        message = (
            f"{self.base.identity.name} normalizes its last MLP's output, so at hypernet.rank={rank} a slot of the "
            f"pointer determines the next token in only {copy_rate:.0%} of trials. Use {remedy}hypernet=memory."
        )
        require(copy_rate >= self.min_copy_rate, message)
        if copy_rate < EXPECTED_COPY_RATE:
            log.warning(message)

    def _select_constant_ids(self, packs: Iterator[Pack]) -> list[int]:
        """The stop token, and then the most frequent tokens of the answers that are not spans."""
        stop_id = self.chat.stop_ids[0]
        counts: Counter[int] = Counter()
        token_count = 0
        while token_count < SURVEYED_TOKENS and (pack := next(packs, None)):
            targets = PointerTargets.from_pack(pack, self.chat, [stop_id])
            counts.update(targets.answers.targets[~targets.is_span].tolist())
            token_count += len(targets.is_span)
        frequent = (token_id for token_id, count in counts.most_common() if token_id != stop_id and count > 1)
        return [stop_id, *islice(frequent, CONSTANT_SLOTS - 1)]

    def forward(self, pack: Pack) -> Loss:
        base = self.base
        hypernet = self.hypernet
        targets = PointerTargets.from_pack(pack, self.chat, self._constant_ids)
        answers = targets.answers
        chunks = extract_chunks(pack)
        candidates = hypernet.compute_candidates(self.compute_features(chunks), chunks)
        view = self.build_view(candidates, pack.chunk_document, targets.position_documents, self._draw_joins(pack))

        # Only a token that is neither in a span nor in a constant slot may come from the base.
        free_indexes = np.flatnonzero(~targets.is_span & (targets.columns[:, 0] < 0))
        unrelated = self.unrelated if self.training else None
        steering = hypernet.steering()
        without_slots = steering | hypernet.compute_empty_slots() if len(free_indexes) or unrelated else steering
        queries, outputs = self.compute_queries(answers, without_slots if len(free_indexes) else steering)
        logits = self.compute_logits(queries, view, base.to_tensor(answers.document))
        columns = base.to_tensor(targets.columns)
        right = logits.gather(1, columns.clamp(min=0)).where(columns >= 0, IMPOSSIBLE)
        right_mass = right.logsumexp(1)
        if len(free_indexes):
            free = base.to_tensor(free_indexes)
            from_base = MARGIN - compute_token_losses(
                base, outputs[free], base.to_tensor(answers.targets[free_indexes])
            )
            right_mass = right_mass.index_put((free,), right_mass[free].logaddexp(from_base))
        slot_mass = logits.logsumexp(1)
        losses = MARGIN + F.softplus(slot_mass - MARGIN) - right_mass
        if not self.training:
            return self.average_losses(answers, losses)

        loss = self.average_losses(answers, losses + OVERFLOW_WEIGHT * (slot_mass - MAX_LOGIT + 1).relu().square())
        usage = right.detach().softmax(1) * (columns >= 0)
        auxiliary = PRIORITY_WEIGHT * _compute_priority_loss(candidates, columns, usage) / len(losses)
        if unrelated:
            auxiliary = auxiliary + UNRELATED_WEIGHT * self._compute_unrelated_loss(unrelated, view, without_slots)
        return Loss(loss.total + auxiliary * loss.weight, loss.weight)

    def compute_queries(self, answers: LabeledBatch, loras: Loras) -> tuple[Tensor, Tensor]:
        """Queries [N, rank] at the positions that predict answers, and the last layer's output there."""
        hypernet = self.hypernet
        mlp_inputs: list[Tensor] = []
        outputs = self.compute_hidden_states(answers, loras, {hypernet.slot_layer.targets[0]: mlp_inputs})
        return hypernet.slot_layer.compute_queries(mlp_inputs[0][0]), outputs

    def build_view(
        self, candidates: Candidates, chunk_documents: np.ndarray, position_documents: np.ndarray, joins: np.ndarray
    ) -> DocumentView:
        """`joins` [G, G] says which documents' text each document's adapter holds."""
        base = self.base
        hypernet = self.hypernet
        grams = torch.tensordot(base.to_tensor(joins[:, chunk_documents]).float(), candidates.grams, 1)
        is_candidate = (base.to_tensor(joins[:, position_documents])[..., None] & (candidates.ids >= 0)).flatten(1)
        is_visible = torch.cat([(hypernet.constant_ids >= 0).expand(len(joins), -1), is_candidate], 1)
        return DocumentView(candidates, is_visible, hypernet.key_encoder.compute_word_keys(grams))

    def compute_logits(self, queries: Tensor, view: DocumentView, documents: Tensor) -> Tensor:
        """[N, columns], for `queries` [N, rank] under the adapters of `documents` [N]."""
        candidates = view.candidates
        word_queries = (queries @ view.word_keys.mT)[documents, torch.arange(len(queries), device=queries.device)]
        word_logits = word_queries @ candidates.words.T
        logits = (queries @ candidates.keys.flatten(0, 1).T).unflatten(1, (-1, 2)) + word_logits[..., None]
        logits = torch.cat([queries @ self.hypernet.compute_constant_keys().T, logits.flatten(1)], 1)
        return (logits + LOGIT_OFFSET).where(view.is_visible[documents], IMPOSSIBLE)

    def _draw_joins(self, pack: Pack) -> np.ndarray:
        documents = np.arange(pack.chunk_document[-1] + 1)
        counts = draw_join_counts(len(documents), self.config.join_share if self.training else 0)
        return (documents - documents[:, None]) % len(documents) <= counts[:, None]

    def _compute_unrelated_loss(self, unrelated: UnrelatedRegularizer, view: DocumentView, loras: Loras) -> Tensor:
        """For each token of some unrelated prompts' answers, no slot may fire, and the base must be as it was."""
        batch = unrelated.draw()
        queries, outputs = self.compute_queries(batch.answers, loras)
        documents = self.base.to_tensor(torch.randint(len(view.word_keys), (len(queries),)).numpy())
        slot_mass = self.compute_logits(queries, view, documents).logsumexp(1)
        total = F.softplus(slot_mass + MARGIN) @ batch.compute_weights(self.base) + batch.compute_divergence(
            self.base, outputs
        )
        return total / len(queries)


def _compute_priority_loss(candidates: Candidates, columns: Tensor, usage: Tensor) -> Tensor:
    """Logistic loss of each candidate's priority against whether an answer used it. `usage` is for `columns`."""
    priorities = candidates.priorities.flatten()
    used = usage.new_zeros(CONSTANT_SLOTS + len(priorities)).index_add(
        0, columns.clamp(min=0).flatten(), usage.flatten()
    )
    is_candidate = (candidates.ids >= 0).flatten().float()
    return F.binary_cross_entropy_with_logits(
        priorities, used[CONSTANT_SLOTS:].clamp(max=1), is_candidate, reduction="sum"
    )
