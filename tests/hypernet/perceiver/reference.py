"""Doc-to-LoRA in plain loops, on tensors under its own names. It shares no code with the package."""

import math

import torch
import torch.nn.functional as F

PERCEIVER = "aggregator.perceiver."


def split_chunks(ids, prefix, suffix, limit):
    """Step 2. `ids` is the whole tokenized turn, affixes included."""
    size = math.ceil(len(ids) / math.ceil(len(ids) / limit))
    pieces = [ids[start : start + size] for start in range(0, len(ids), size)]
    return [(prefix if n > 0 else []) + p + (suffix if n < len(pieces) - 1 else []) for n, p in enumerate(pieces)]


def compute_features(stock, ids, kind, layers, exit_layer):
    """Step 3, with a stock transformers model: a list of [tokens, hidden]."""
    with torch.no_grad():
        states = [state[0] for state in stock.model(torch.tensor([ids]), output_hidden_states=True).hidden_states]
        if kind == "embed_only":
            return [states[0]]
        if kind == "early_exit":
            return [stock.model.norm(states[exit_layer])]
        return [*states[: layers - 1], stock.model.norm(states[layers - 1])]


def apply_rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def apply_gated_mlp(w, name, x):
    inner = F.silu(x @ w[f"{name}.gate_proj.weight"].T) * (x @ w[f"{name}.up_proj.weight"].T)
    return inner @ w[f"{name}.down_proj.weight"].T


def apply_layer(w, name, z, c):
    """One layer of step 5. `c` is None in self-attention."""
    u = apply_rms_norm(z, w[f"{name}.input_latents_layernorm.weight"])
    s = u if c is None else apply_rms_norm(c, w[f"{name}.input_context_layernorm.weight"])
    q, k, v = ((x @ w[f"{name}.self_attn.{p}_proj.weight"].T).split(128, -1) for p, x in [("q", u), ("k", s), ("v", s)])
    heads = [(q[h] @ k[h // 4].T / math.sqrt(128)).softmax(-1) @ v[h // 4] for h in range(16)]
    attended = torch.cat(heads, -1) @ w[f"{name}.self_attn.o_proj.weight"].T
    z = z + apply_rms_norm(attended, w[f"{name}.post_attention_layernorm.weight"])
    mixed = apply_gated_mlp(w, f"{name}.mlp", apply_rms_norm(z, w[f"{name}.pre_ff_layernorm.weight"]))
    return z + apply_rms_norm(mixed, w[f"{name}.post_ff_layernorm.weight"])


def apply_perceiver(w, sequence, blocks, self_attention):
    """Steps 4 to 6."""
    c = apply_gated_mlp(w, f"{PERCEIVER}modality_projection", sequence)
    z = w[f"{PERCEIVER}encoder.latents_q"]
    for i in range(blocks * (1 + self_attention)):
        z = apply_layer(w, f"{PERCEIVER}encoder.layers.{i}", z, c if i % (1 + self_attention) == 0 else None)
    c = apply_rms_norm(z, w[f"{PERCEIVER}encoder.layernorm.weight"])
    z = apply_layer(w, f"{PERCEIVER}decoder.layers.0", w[f"{PERCEIVER}decoder.latents_q"], c)
    return apply_rms_norm(z, w[f"{PERCEIVER}decoder.layernorm.weight"])


def apply_pre_head(w, p, x, index):
    """One block of step 8, for the layer `index`."""

    def apply_layer_norm(name, x):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    if f"layers.{p}.layers.0.weight" in w:
        offset = f"layers.{p}.layers"
        y = F.silu(
            apply_layer_norm(f"{offset}.0", x) @ w[f"{offset}.1.weight"][index] + w[f"{offset}.1.bias"][0, index, 0, 0]
        )
        return x + apply_layer_norm(
            f"{offset}.4", y @ w[f"{offset}.3.weight"][index] + w[f"{offset}.3.bias"][0, index, 0, 0]
        )
    offset = f"layers.{p}.mlp"
    y = F.silu(apply_layer_norm(f"{offset}.0", x) @ w[f"{offset}.2.weight"].T + w[f"{offset}.2.bias"])
    return x + apply_layer_norm(f"{offset}.6", y @ w[f"{offset}.5.weight"].T + w[f"{offset}.5.bias"])


def compute_chunk_loras(w, sequences, recipe, sizes):
    """Steps 4 to 10: {(layer, module): (A [r, I], B [r, O])}. `sizes` maps a module to (I, O)."""
    modules = sorted(sizes)
    rows = torch.cat([apply_perceiver(w, sequence, recipe.blocks, recipe.self_attention) for sequence in sequences])
    rows = rows.view(recipe.layers, len(modules), recipe.rank, -1)
    loras = {}
    for index in range(recipe.layers):
        for m, module in enumerate(modules):
            x = rows[index, m]
            for p in range(4 if recipe.pre_head is None else recipe.pre_head):
                x = apply_pre_head(w, p, x, index)
            head = w["head.weight"][index] if len(modules) == 1 else w["head.weight"][index, m]
            output_directory = x / x.norm(dim=-1, keepdim=True) @ head
            i, o = sizes[module]
            a = output_directory[:, :i]
            b = output_directory[:, i : i + o]
            loras[index, module] = a * w[f"scaler_A.{module}"][0, index], b * w[f"scaler_B.{module}"][0, index]
    return loras


def join_chunks(w, per_chunk, recipe):
    """Step 11: the layer index, the module, A and B of each adapted weight."""
    for index, module in per_chunk[0]:
        pairs = [loras[index, module] for loras in per_chunk]
        if recipe.use_bias is not False:
            pairs.append((w[f"bias_A.{module}"][index], w[f"bias_B.{module}"][index]))
        yield index, module, *(torch.cat(side) for side in zip(*pairs, strict=True))


def compute_l1(w, per_chunk, recipe):
    return torch.stack([a.abs().mean() + b.abs().mean() for _, _, a, b in join_chunks(w, per_chunk, recipe)]).mean()


def compute_updates(w, per_chunk, recipe):
    """Step 12: what is added to each module's weight."""
    result = {}
    for index, module, a, b in join_chunks(w, per_chunk, recipe):
        block = "self_attn" if module in ("q_proj", "k_proj", "v_proj", "o_proj") else "mlp"
        result[f"model.layers.{index}.{block}.{module}"] = recipe.alpha * b.T @ a
    return result
