"""The pointer's keys for one document, position by position, from the equations in docs/hypernetworks.md."""

import math

import torch
import torch.nn.functional as F

from ctx_to_lora.hypernet.pointer import keys as constants
from ctx_to_lora.hypernet.pointer.encoder import BIAS_RATE, MAX_DISTANCE
from ctx_to_lora.hypernet.pointer.network import PRIORITY_OFFSET, SHARED_KEY_RATE
from ctx_to_lora.hypernet.pointer.slots import LOGIT_OFFSET


def normalize(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def look_up_distances(table, i, length):
    """[heads, length]: the table's entries for the distance from position i to each position."""
    indexes = [MAX_DISTANCE + max(-MAX_DISTANCE, min(MAX_DISTANCE, j - i)) for j in range(length)]
    return BIAS_RATE * table[:, indexes]


def run_block(block, x):
    padded = F.pad(normalize(x), (0, 0, 3, 3))
    kernel = block.convolution.weight[:, 0].T
    x = x + torch.stack([(padded[i : i + 7] * kernel).sum(0) + block.convolution.bias for i in range(len(x))])
    q, k, v = block.qkv(normalize(x)).view(len(x), 3, block.head_count, -1).unbind(1)
    attended = []
    for i in range(len(x)):
        scores = (q[i] * k).sum(-1) / q.shape[-1] ** 0.5 + look_up_distances(block.distance_bias, i, len(x)).T
        attended.append((scores.softmax(0)[..., None] * v).sum(0).flatten())
    x = x + block.output(torch.stack(attended))
    return x + block.mlp(normalize(x))


def sum_words(window, hidden, codes):
    boundary, importance, topic = window.to_gates(hidden).chunk(3, 1)
    crossings = F.softplus(3 * boundary - 4)
    near_query, far_query, near_key, far_key = window.to_content(hidden).chunk(4, 1)
    scale = window.CONTENT_DIM**-0.5
    words = torch.zeros_like(codes)
    for i in range(len(hidden)):
        by_distance = look_up_distances(window.distance_weights, i, len(hidden))
        for j in range(len(hidden)):
            decay = (-crossings[min(i, j) + 1 : max(i, j) + 1].sum(0)).exp()
            near = by_distance[:, j] * 2 * (scale * near_query[i] @ near_key[j]).sigmoid() * decay
            far = (scale * far_query[i] @ far_key[j] + topic[j] - 4).sigmoid()
            words[i] += ((near + far) * 2 * importance[j].sigmoid()).repeat_interleave(
                codes.shape[1] // len(near)
            ) * codes[j]
    return words


def encode_chunk(hypernet, chunk, header_length):
    """The encoder's states, word codes and context codes, from the header's last token on."""
    encoder = hypernet.key_encoder
    ids = chunk[header_length - 1 :].tolist()
    features = (hypernet.encode([chunk])[header_length - 1 :] - encoder.feature_mean) / encoder.feature_scale
    features = features.clamp(-constants.FEATURE_LIMIT, constants.FEATURE_LIMIT)
    states, values = features[:, : -encoder.value_size], features[:, -encoder.value_size :]
    embeddings = hypernet.slot_layer.embed_tokens(torch.tensor(ids))
    hidden = encoder.project(torch.cat([embeddings, states], 1))
    hidden = hidden + torch.stack([math.log(ids.count(token_id)) * encoder.count_embedding for token_id in ids])
    for block in encoder.blocks:
        hidden = run_block(block, hidden)
    hidden = normalize(hidden)
    word_codes = torch.cat([values, embeddings, hidden], 1) @ encoder.to_word_code
    context_codes = torch.cat([embeddings, states[:, -encoder.hidden_size :], hidden], 1) @ encoder.to_context_code
    return ids, hidden, constants.WORD_CODE_RATE * word_codes, constants.CONTEXT_CODE_RATE * context_codes


@torch.no_grad()
def list_candidates(hypernet, chunks, header_length):
    """The (priority, token id, key) of each candidate of the document that has these chunks."""
    encoder = hypernet.key_encoder
    encoded = [encode_chunk(hypernet, chunk, header_length) for chunk in chunks]
    gram = sum(torch.outer(code, code) for _, _, codes, _ in encoded for code in codes)
    mean_moment = gram.trace() / len(gram)
    relative, absolute = (constants.RIDGE_RATE * encoder.log_ridge).exp()
    ridge = relative * mean_moment + absolute * len(gram)
    inverse = (ridge + mean_moment / 2) * torch.linalg.inv(gram + ridge * torch.eye(len(gram)))
    shared_key = SHARED_KEY_RATE * hypernet.shared_key - LOGIT_OFFSET * hypernet.slot_layer.unit_key
    candidates = []
    for ids, hidden, word_codes, context_codes in encoded:
        words = sum_words(encoder.window, hidden, word_codes)
        for i in range(len(ids)):
            word_term = constants.WORD_GAIN * constants.WORD_CODE_RATE * words[i] @ inverse @ encoder.from_word_code
            context_term = constants.CONTEXT_CODE_RATE * context_codes[i] @ encoder.from_context_code
            key = shared_key + word_term + constants.CONTEXT_GAIN * context_term
            copy = [(0, ids[i + 1], hidden[i + 1])] if i + 1 < len(ids) else []
            stop = [(1, int(hypernet.constant_ids[0]), hidden[i])] if i else []
            for side, token_id, state in copy + stop:
                priority = float(state @ encoder.to_priorities[side]) + PRIORITY_OFFSET
                candidates.append((priority, token_id, key + constants.DENSE_GAIN * state @ encoder.to_dense[side]))
    return candidates
