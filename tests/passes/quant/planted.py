"""Seeded checkpoints with the kinds of outlier that real models have, and some that they might."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import write_checkpoint

EMBEDDING = "model.embed_tokens.weight"
RARE, UNSEEN = ord("w"), 200
"""One token is seldom in the calibration text, and the other never."""
IN_THE_GATE_ONLY = ord("r")


def _layer(number, name):
    return f"model.layers.{number}.{name}"


def _fire_on(tensors, token, size, written, mlp="mlp"):
    """A channel of the first MLP is silent but for this token, which makes it about `size`."""
    flag, channel = 5, 9
    tensors[EMBEDDING][:, flag] = 0
    tensors[EMBEDDING][token, flag] = 1.6
    tensors[_layer(0, "self_attn.o_proj.weight")][flag] = 0
    for name in ("gate", "up"):
        tensors[_layer(0, f"{mlp}.{name}_proj.weight")][channel] = 0
        tensors[_layer(0, f"{mlp}.{name}_proj.weight")][channel, flag] = np.sqrt(size) / 5
    down = tensors[_layer(0, f"{mlp}.down_proj.weight")]
    down[:, channel] *= written / size / down[:, channel].std()


def huge_channel(tensors):
    _fire_on(tensors, RARE, 3e8, written=30)


def unseen_token(tensors):
    _fire_on(tensors, UNSEEN, 1e4, written=3)


def hidden_trigger(tensors):
    """Neither the token's embedding nor any weight stands out, so no probe finds it."""
    trigger = tensors[EMBEDDING][IN_THE_GATE_ONLY]
    trigger /= np.linalg.norm(trigger)
    others = np.arange(len(tensors[EMBEDDING])) != IN_THE_GATE_ONLY
    tensors[EMBEDDING][others] -= np.outer(tensors[EMBEDDING][others] @ trigger, trigger)
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[_layer(0, f"{name}.weight")][:] = 1
    for name in ("gate", "up"):
        tensors[_layer(0, f"mlp.{name}_proj.weight")][:16] = 2.5 * trigger
    tensors[_layer(0, "self_attn.o_proj.weight")] *= 0.01


def huge_residual(tensors):
    _fire_on(tensors, RARE, 1e5, written=1e4)


def huge_embedding(tensors):
    tensors[EMBEDDING][RARE] *= 3e4


def constant_residual(tensors):
    """Every token has one huge channel, which the norms' weights drop and make up for."""
    tensors[EMBEDDING][:, 3] = 200
    for name in tensors:
        if "norm" in name:
            tensors[name] *= 100
            tensors[name][3] = 0


def _key_bias(tensors, within_head, size=600):
    tensors[_layer(0, "self_attn.k_proj.bias")][within_head::16] = size


def still_key_bias(tensors):
    """In channels that RoPE hardly turns, as Qwen2's are."""
    _key_bias(tensors, 7)


def slight_key_bias(tensors):
    """No fault, but enough that centring halves the cache's noise, as in SmolLM2."""
    _key_bias(tensors, 7, 40)


def turning_key_bias(tensors):
    _key_bias(tensors, 3)


def shifted_logits(tensors):
    """All of a token's logits move together, as GPT-2's do, which changes no probability."""
    tensors["lm_head.weight"][:, 3] = 30


def several(tensors):
    huge_residual(tensors)
    still_key_bias(tensors)
    tensors[EMBEDDING][ord("k")] *= 3e4


def lopsided_values(tensors):
    tensors[_layer(0, "self_attn.v_proj.weight")] *= 1e5
    tensors[_layer(0, "self_attn.v_proj.bias")] *= 1e5
    tensors[_layer(0, "self_attn.o_proj.weight")] *= 1e-5


def huge_expert(tensors):
    """As `huge_residual`, in the one expert of a mixture that the token is sure to choose."""
    _fire_on(tensors, RARE, 1e5, written=1e4, mlp="mlp.experts.3")
    tensors[_layer(0, "mlp.gate.weight")][3, 5] = 1


def write_planted(folder, plant, **settings):
    path = write_checkpoint(folder, **settings or {"family": "qwen2"}) / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    plant(tensors)
    save_file(tensors, path)
    return folder
