"""Training objectives: computing the loss of a pack."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ctx_to_lora.assets import create_private_cache
from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data.config import DataConfig
from ctx_to_lora.data.pack import Pack
from ctx_to_lora.errors import require
from ctx_to_lora.hypernet.contract import CalibrationBatch, Chunks, Hypernet
from ctx_to_lora.model.attention import PackedAttention
from ctx_to_lora.model.base import Base, parse_layer_index
from ctx_to_lora.model.deduplication import DeduplicatedAttention
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Loras, Routing
from ctx_to_lora.model.loss import TopKLogprobs, compute_token_losses
from ctx_to_lora.train.activation_cache import ActivationCache
from ctx_to_lora.train.auxiliary_texts import AuxiliaryTexts
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.filler import Filler, join_documents
from ctx_to_lora.train.labeled_batch import LabeledBatch
from ctx_to_lora.train.regularization import UnrelatedRegularizer
from ctx_to_lora.train.teacher import LiveTeacher


class Loss(NamedTuple):
    """A loss sum and its denominator. Both are additive over packs, so the mean is independent of a step's split."""

    total: Tensor
    weight: float


def extract_chunks(pack: Pack) -> Chunks:
    return Chunks(np.split(pack.context_ids, pack.context_cu_seqlens[1:-1]), int(pack.context_mask.argmax()))


class Objective(nn.Module):
    """The module that `fit` trains. Calling it on a pack returns a `Loss`.

    It implements the student's forward pass. A subclass provides the LoRAs.

    Args:
        base: The frozen model.
        targets: The names of the adapted modules.
        config: The training settings.
        setting: Added to the activation cache's key. It must identify anything else that cached values depend on.
    """

    def __init__(self, base: Base, targets: Sequence[str], config: TrainConfig, setting: str = "") -> None:
        super().__init__()
        self.base = base
        self.config = config
        self.first_layer = min(map(parse_layer_index, targets))
        self.progress = 1.0  # the completed fraction of the run; `fit` updates it
        self.cache = None
        if config.cache_gb and base.device.type == "cpu":
            setting = f"{base.identity} {base.dtype} {self.first_layer} {setting}"
            self.cache = ActivationCache(create_private_cache("activations"), setting, config.cache_gb * 1e9)
        if base.device.type == "cuda" and config.compile:
            base.compile()

    def __call__(self, pack: Pack) -> Loss:
        """`pack` may hold arrays, lists or tensors: its layout is computed on the host."""
        return super().__call__(pack.numpy())

    def start(self, packs: Iterable[Pack]) -> None:
        """Initialize the objective. It is called once, before the first step of a run.

        Args:
            packs: The packs of the first epoch.
        """

    def compute_hidden_states(
        self, answers: LabeledBatch, loras: Loras, captured_inputs: dict[str, list[Tensor]] | None = None
    ) -> Tensor:
        """Return the last layer's output [N, hidden] at the positions that predict an answer token.

        Args:
            answers: The sequences to run.
            loras: The LoRAs of each group in `answers`.
            captured_inputs: Passed to `Base.run`. The last MLP's inputs are those at the N positions.
        """
        base = self.base
        hidden, attention = base.prepare_inputs(answers.layout)
        frozen_layers = range(self.first_layer)
        if self.training and self.config.neftune_alpha > 0:
            hidden = base.run(self._add_embedding_noise(hidden), attention, layers=frozen_layers)
        elif self.cache and frozen_layers:
            hidden = self.cache.get_activations(
                "qas", answers.groups, lambda new: self._compute_frozen_states(answers.groups, new)
            )[None]
        else:
            hidden = self._run_frozen_layers(hidden, attention)
        routing = Routing(loras, answers.layout.group_lengths)
        adapted_layers = range(self.first_layer, base.depth)
        hidden = base.run(
            hidden,
            attention,
            routing,
            layers=adapted_layers,
            captured_inputs=captured_inputs,
            recompute=self.config.recompute,
            output_indices=answers.rows,
        )
        return hidden[0]

    def compute_loss(
        self, answers: LabeledBatch, hidden: Tensor, teacher: TopKLogprobs | None, penalty: Tensor | None = None
    ) -> Loss:
        """Return the cross-entropy of the answers, or their KL divergence from `teacher`.

        Args:
            answers: The sequences and their N labelled tokens.
            hidden: The output [N, hidden] of `compute_hidden_states`.
            teacher: The target distribution at each labelled token, if any.
            penalty: A term [G] for each document, added to the loss of each of its tokens.
        """
        base = self.base
        losses = compute_token_losses(base, hidden, base.to_tensor(answers.targets), teacher)
        if penalty is not None:
            losses = losses + penalty[base.to_tensor(answers.document)]
        return self.average_losses(answers, losses)

    def average_losses(self, answers: LabeledBatch, losses: Tensor) -> Loss:
        """Weight the per-token losses according to `train.average`.

        Args:
            answers: The sequences and their N labelled tokens.
            losses: The loss [N] of each labelled token.
        """
        if self.config.average == "token":
            return Loss(losses.sum(), len(losses))
        counts = np.bincount(answers.document)
        shares = self.base.to_tensor(1 / counts[answers.document].astype(np.float32))
        return Loss(losses @ shares, int(np.count_nonzero(counts)))

    def get_stored_teacher(self, pack: Pack) -> TopKLogprobs | None:
        """Return the teacher's stored log-probabilities on the base's device, or None if there are none.

        Args:
            pack: A pack of NumPy arrays.
        """
        if pack.teacher_ids is None or pack.teacher_logprobs is None:
            return None
        return TopKLogprobs(self.base.to_tensor(pack.teacher_ids), self.base.to_tensor(pack.teacher_logprobs))

    @torch.no_grad()
    def compute_mean_loss(self, packs: Sequence[Pack]) -> float:
        """Return the mean loss, in eval mode and without gradients.

        Args:
            packs: The held-out packs.
        """
        self.eval()
        losses = [self(pack) for pack in tqdm(packs, desc="Held-out loss", unit="pack", delay=3, leave=False)]
        return float(sum(loss.total for loss in losses) / sum(loss.weight for loss in losses))

    def _add_embedding_noise(self, hidden: Tensor) -> Tensor:
        """NEFTune (Jain et al. 2023) on a pack's embeddings [1, R, hidden], ahead of the factor that Gemma applies."""
        scale = float(getattr(self.base.decoder.embed_tokens, "embed_scale", 1))
        bound = scale * self.config.neftune_alpha / hidden.numel() ** 0.5
        return hidden + torch.empty_like(hidden).uniform_(-bound, bound)

    def _compute_frozen_states(self, groups: list[list[np.ndarray]], indices: list[int]) -> list[Tensor]:
        """Return the inputs of the first adapted layer, for the `groups` at `indices`."""
        layout = Layout.from_groups([groups[index] for index in indices])
        hidden = self._run_frozen_layers(*self.base.prepare_inputs(layout))
        return list(hidden[0].split(layout.group_lengths))

    def _run_frozen_layers(self, hidden: Tensor, attention: PackedAttention) -> Tensor:
        """No adapter applies in these layers, so on a CPU the sequences of all documents share their prefixes."""
        layers = range(self.first_layer)
        if not (hidden.is_cpu and layers):
            return self.base.run(hidden, attention, layers=layers)
        distinct = DeduplicatedAttention(attention)
        return distinct.restore_duplicates(self.base.run(distinct.select_distinct(hidden), distinct, layers=layers))


class DocumentObjective(Objective):
    """The base class of the objectives that train a hypernetwork. It calibrates it, and encodes the documents.

    Args:
        hypernet: The hypernetwork to train.
        config: The training settings.
        unrelated: Adds a loss for changing the base's answers to unrelated prompts.

    Attributes:
        name: It trains the hypernetworks whose `objective` is this name.
        validates_on_base_loss: Whether the validation loss is the adapted base's cross-entropy, or else its own loss.
    """

    name: ClassVar[str]
    validates_on_base_loss: ClassVar[bool] = True

    def __init__(self, hypernet: Hypernet, config: TrainConfig, unrelated: UnrelatedRegularizer | None) -> None:
        require(
            hypernet.objective == self.name,
            f"{type(self).__name__} cannot train the {hypernet.config.kind} hypernetwork. Use create_objective from "
            "ctx_to_lora.train.factory.",
        )
        super().__init__(hypernet.base, hypernet.targets, config, hypernet.encoding)
        self.hypernet = hypernet
        self.unrelated = unrelated

    @classmethod
    def create(cls, model: ContextModel, config: TrainConfig, texts: AuxiliaryTexts) -> Self:
        """Return this objective with all the components that `config` enables.

        Args:
            model: The hypernetwork to train, and its chat formats.
            config: The training settings.
            texts: The content of `config.filler` and `config.unrelated`.
        """
        raise NotImplementedError

    @classmethod
    def validate_settings(cls, config: TrainConfig, data: DataConfig) -> None:
        """Raise `CtxToLoraError` if a setting is incompatible with this objective.

        Args:
            config: The training settings.
            data: The data settings.
        """

    def start(self, packs: Iterable[Pack]) -> None:
        """Calibrate the hypernetwork.

        Args:
            packs: The packs of the first epoch.
        """
        batches = ((extract_chunks(pack), LabeledBatch.from_pack(pack)) for pack in map(Pack.numpy, packs))
        self.hypernet.calibrate(CalibrationBatch(chunks, qas.layout, qas.rows) for chunks, qas in batches)

    @torch.no_grad()
    def compute_features(self, chunks: Chunks) -> Tensor:
        """Return the output of the hypernetwork's `encode`, through the activation cache if it is enabled.

        Args:
            chunks: The chunks to encode.
        """

        def encode_chunks(indices: list[int]) -> list[Tensor]:
            ids = [chunks.ids[index] for index in indices]
            return list(self.hypernet.encode(ids).split([len(chunk) for chunk in ids]))

        if self.cache:
            return self.cache.get_activations("chunk", [[ids] for ids in chunks.ids], encode_chunks)
        return self.hypernet.encode(chunks.ids)


class HypernetObjective(DocumentObjective):
    """Trains a hypernetwork so that the base, with a document's LoRAs, predicts the answers about that document.

    Args:
        hypernet: The hypernetwork to train.
        config: The training settings.
        teacher: Provides target distributions, in place of the packs' labels or stored log-probabilities.
        filler: Adds irrelevant text to each document.
        unrelated: Adds a loss for changing the base's answers to unrelated prompts.
    """

    name = Hypernet.objective

    def __init__(
        self,
        hypernet: Hypernet,
        config: TrainConfig,
        teacher: LiveTeacher | None = None,
        filler: Filler | None = None,
        unrelated: UnrelatedRegularizer | None = None,
    ) -> None:
        super().__init__(hypernet, config, unrelated)
        self.teacher = teacher or self.get_stored_teacher
        self.filler = filler

    @classmethod
    def create(cls, model: ContextModel, config: TrainConfig, texts: AuxiliaryTexts) -> Self:
        teacher = LiveTeacher(model.base, model.chat) if config.live_teacher else None
        filler = Filler(texts.filler, model.hypernet, model.context_chat, config) if texts.filler else None
        return cls(model.hypernet, config, teacher, filler, texts.create_regularizer(model, config))

    def forward(self, pack: Pack) -> Loss:
        """Return the loss of one pack, including any regularization.

        Args:
            pack: A pack of NumPy arrays.
        """
        answers = LabeledBatch.from_pack(pack)
        teacher = self.teacher(pack)
        loras = self.compute_loras(pack)
        loss = self.compute_loss(
            answers, self.compute_hidden_states(answers, loras), teacher, self.hypernet.penalty(loras)
        )
        if self.unrelated is None:
            return loss
        document = int(torch.randint(len(answers.groups), ()))
        document_loras = {name: lora.take([document]) for name, lora in loras.items()}
        batch = self.unrelated.draw()
        divergence = batch.compute_divergence(self.base, self.compute_hidden_states(batch.answers, document_loras))
        return Loss(loss.total + divergence * loss.weight / len(answers.targets), loss.weight)

    def compute_loras(self, pack: Pack) -> Loras:
        """Return the LoRAs of each document, after any joining and filler.

        Args:
            pack: A pack of NumPy arrays.
        """
        documents: Sequence[Tensor] = self._compute_summaries(extract_chunks(pack)).split(
            np.bincount(pack.chunk_document).tolist()
        )
        if self.config.join_share:
            documents = join_documents(documents, self.config.join_share)
        if self.filler:
            documents = self.filler.add_filler(documents, self._compute_summaries(self.filler.draw()), self.progress)
        return self.hypernet(documents)

    def _compute_summaries(self, chunks: Chunks) -> Tensor:
        return self.hypernet.summarize(self.compute_features(chunks), chunks)
