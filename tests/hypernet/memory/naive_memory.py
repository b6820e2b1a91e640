"""The memory hypernetwork, one token at a time, in float64 on the stock model. It imports nothing of the package.

`weights` is the hypernetwork's state dict as NumPy arrays, and `config` its settings. The constants are part of the
checkpoint format: stored weights give another adapter if one changes.
"""

import math

import numpy as np
import torch


def apply_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def to_array(tensor):
    return tensor.detach().double().numpy()


def capture_activations(stock_model, token_ids):
    """The input and the output [tokens, width] of each linear layer and decoder layer, by module name."""
    inputs = {}
    outputs = {}
    hooks = []
    for name, module in stock_model.named_modules():
        if isinstance(module, torch.nn.Linear) or module in list(stock_model.model.layers):

            def record_activation(_module, arguments, result, name=name):
                inputs[name] = to_array(arguments[0][0])
                outputs[name] = to_array(result[0])

            hooks.append(module.register_forward_hook(record_activation))
    stock_model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return inputs, outputs


def mix_tokens(weights, token_features):
    """Each token's feature: itself, its predecessor, a convolution of width 9, and a decaying sum over 48 tokens."""
    projected = [weights["mixer.project.1.weight"] @ x + weights["mixer.project.1.bias"] for x in token_features]
    mixed = []
    for index, own in enumerate(projected):
        previous = projected[index - 1] if index else np.zeros_like(own)
        convolved = weights["mixer.nearby.bias"].copy()
        decayed = np.zeros_like(own)
        for other_index, other in enumerate(projected):
            offset = other_index - index
            if abs(offset) <= 4:
                convolved += weights["mixer.nearby.weight"][:, 0, offset + 4] * other
            if 0 < abs(offset) <= 48:
                decayed += math.exp(-abs(offset) / 8) / 6 * other
        views = np.concatenate([own, previous, convolved, decayed])
        hidden = weights["mixer.combine.0.weight"] @ views + weights["mixer.combine.0.bias"]
        hidden = np.array([x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in hidden])
        hidden = (hidden - hidden.mean()) / math.sqrt(hidden.var() + 1e-5)
        mixed.append(hidden * weights["mixer.combine.2.weight"] + weights["mixer.combine.2.bias"])
    return mixed


def separate_values(stock_model, weights, token_ids, values):
    """Ridge regression for values that each raise the logit of one of the chunk's distinct tokens."""
    norm_weight = to_array(stock_model.model.norm.weight) + stock_model.config.model_type.startswith("gemma")
    norm_weight = np.copysign(np.maximum(np.abs(norm_weight), 0.3), norm_weight)
    head = to_array(stock_model.lm_head.weight)
    distinct_ids = sorted(set(token_ids))
    distinct_values = np.array([values[token_ids.index(token_id)] for token_id in distinct_ids])
    logit_changes = np.zeros((len(distinct_ids), len(distinct_ids)))
    for row, value in enumerate(distinct_values):
        for column, token_id in enumerate(distinct_ids):
            logit_changes[row, column] = (value * norm_weight) @ (head[token_id] - weights["value_mean"])
    system = logit_changes / logit_changes.diagonal().mean() + 0.02 * np.eye(len(distinct_ids))
    separated = np.linalg.inv(system) @ distinct_values
    return [separated[distinct_ids.index(token_id)] for token_id in token_ids]


def sum_neighbours(weights, search_index, token_ids, mixed, values):
    """For each token, the sum of all tokens' values, weighted by distance, boundaries in between and own weight."""
    prefix = "search.neighbourhood."
    heads = [weights[prefix + "to_heads.weight"] @ x + weights[prefix + "to_heads.bias"] for x in mixed]
    boundary_logits, gate_logits, share_logits = np.reshape(heads, (len(mixed), 3, -1))[:, :, search_index].T
    boundaries = np.log1p(np.exp(3 * boundary_logits - 4))
    shares = np.exp(np.clip(share_logits / 2, -8, 8))
    token_weights = []
    for index, token_id in enumerate(token_ids):
        total_share = sum(share for share, other_id in zip(shares, token_ids, strict=True) if other_id == token_id)
        token_weights.append(2 * apply_sigmoid(gate_logits[index]) * shares[index] / total_share)
    sums = []
    for index in range(len(token_ids)):
        total = np.zeros_like(values[0])
        for other_index, value in enumerate(values):
            offset = max(-32, min(other_index - index, 32))
            by_distance = 5 * weights[prefix + "by_distance"][search_index, offset + 32]
            crossed = boundaries[min(index, other_index) + 1 : max(index, other_index) + 1].sum()
            total += by_distance * math.exp(-crossed) * token_weights[other_index] * value
        sums.append(total)
    return sums


def compute_keys_and_values(stock_model, config, weights, chunk_ids, header_length):
    """For each memory, recall ones first, the (key, value) of each token of one chunk's text."""
    inputs, outputs = capture_activations(stock_model, chunk_ids)
    positions = range(header_length, len(chunk_ids))
    token_ids = chunk_ids[header_length:]
    head = to_array(stock_model.lm_head.weight)
    embeddings = [normalize_vector((head[i] - weights["value_mean"]) @ weights["value_basis"]) for i in token_ids]

    token_features = []
    for position, embedding in zip(positions, embeddings, strict=True):
        states = [outputs[f"model.layers.{layer}"][position] for layer in config.feature_layers]
        normalized_states = [np.clip(state / np.sqrt(np.mean(state**2)), -4, 4) for state in states]
        token_features.append(np.concatenate([*normalized_states, embedding * math.sqrt(len(embedding))]))
    mixed = mix_tokens(weights, token_features)
    if config.search_layers:
        for index, token_id in enumerate(token_ids):
            mixed[index] = mixed[index] + math.log(token_ids.count(token_id)) * weights["search.by_repeats"]
    stored = separate_values(stock_model, weights, token_ids, embeddings) if config.separate else embeddings

    memories = []  # the keys and values before the mixer corrects and gates them
    for index, layer in enumerate(config.layers):
        activations = inputs[f"model.layers.{layer}.mlp.down_proj"]
        key_map = weights["key_basis"][index] @ weights["projection"][index]
        memories.append(([activations[position - 1] @ key_map for position in positions], stored))
    for index, layer in enumerate(config.search_layers):
        attention_values = outputs[f"model.layers.{layer}.self_attn.v_proj"]
        key_map = weights["search.basis"][index] @ weights["search.projection"][index]
        keys = [attention_values[position] @ key_map for position in positions]
        memories.append((keys, sum_neighbours(weights, index, token_ids, mixed, stored)))

    pairs_by_memory = []
    for index, (keys, values) in enumerate(memories):
        pairs = []
        for key, value, feature in zip(keys, values, mixed, strict=True):
            gates = 2 * apply_sigmoid(weights["to_gates.weight"] @ feature + weights["to_gates.bias"])
            gated_key = gates[index] * normalize_vector(key + 3 * feature @ weights["to_key"][index])
            gated_value = gates[len(memories) + index] * (value + 0.1 * feature @ weights["to_value"][index])
            pairs.append((gated_key, gated_value))
        pairs_by_memory.append(pairs)
    return pairs_by_memory


def solve_memory(config, weights, index, pairs):
    """B [rank, out] of memory `index`: `(K^T K + ridge I)^-1 K^T V` times a gain, plus a constant."""
    gram = sum(np.outer(key, key) for key, _ in pairs)
    correlation = sum(np.outer(key, value) for key, value in pairs)
    ridge = math.exp(10 * weights["log_ridge"][index].item())
    gain = math.exp(10 * weights["log_gain"][index].item()) * (1 + ridge) / math.sqrt(config.rank)
    if config.search_layers:
        load = np.trace(gram) / config.rank
        gain *= ((1 + load) / 2) ** (10 * weights["search.growth"][index].item())
    solution = np.linalg.inv(gram + ridge * np.eye(config.rank)) @ correlation
    return weights["output_scale"][index] * (gain * solution + 0.075 * weights["constant"][index])


def compute_search_query_map(weights, index):
    """A [width of all heads, rank] of search memory `index`: each query head uses its value head's key map."""
    key_map = weights["search.basis"][index] @ weights["search.projection"][index]
    head_weights = weights["search.head_weights"][index]
    blocks = []
    for value_head_map, query_head_weights in zip(np.split(key_map, len(head_weights)), head_weights, strict=True):
        blocks += [5 * weight.item() * value_head_map for weight in query_head_weights]
    return np.concatenate(blocks)


def compute_weight_updates(stock_model, config, state_dict, chunks, header_length):
    """The update [out, in] of each adapted module's weight, for one document's `chunks` of token ids."""
    weights = {name: to_array(tensor) for name, tensor in state_dict.items()}
    by_chunk = [compute_keys_and_values(stock_model, config, weights, list(ids), header_length) for ids in chunks]
    query_maps = {}
    for index, layer in enumerate(config.layers):
        query_maps[f"model.layers.{layer}.mlp.down_proj"] = weights["key_basis"][index] @ weights["projection"][index]
    for index, layer in enumerate(config.search_layers):
        query_maps[f"model.layers.{layer}.self_attn.o_proj"] = compute_search_query_map(weights, index)

    updates = {}
    for index, (name, query_map) in enumerate(query_maps.items()):
        pairs = [pair for pairs_by_memory in by_chunk for pair in pairs_by_memory[index]]
        updates[name] = (query_map @ solve_memory(config, weights, index, pairs)).T
    if config.search_layers:
        steered = [f"{layer}.self_attn.{name}" for layer in config.search_layers for name in ("q_proj", "k_proj")]
        steered += [f"{layer}.mlp.gate_proj" for layer in config.layers]
        for index, name in enumerate(steered):
            update = weights[f"search.steering_a.{index}"][0] @ weights[f"search.steering_b.{index}"][0]
            updates[f"model.layers.{name}"] = update.T
    return updates
