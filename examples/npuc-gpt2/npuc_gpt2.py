"""GPT-2 as an npuc plugin: one family, built from npuc's own ops."""

import re

import attrs

from npuc.plugin import Blocks, Family, ModelConfig, Settings, SSAValue, Weight, llm, shape_of

# The forms of GELU that transformers has, as `llm.gelu` names them.
GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}


@attrs.frozen(kw_only=True)
class Gpt2(ModelConfig):
    """Learned positions, then pre-norm layers with LayerNorm, attention and a GELU MLP."""

    EMBEDDING = "wte.weight"

    heads: int
    mlp_width: int
    epsilon: float
    gelu: str
    scales_by_size: bool
    scales_by_depth: bool

    def build(self, net: Blocks) -> SSAValue:
        words = net.embedding("wte", net.tokens, self.vocabulary, self.width)
        places = net.embedding("wpe", net.positions, self.longest_context, self.width)
        x = net.add("wpe", words, places)
        for layer in range(self.layers):
            path = f"h.{layer}"
            normal = net.layer_norm(f"{path}.ln_1", x, self.epsilon)
            x = net.add(path, x, self.attention(net, f"{path}.attn", layer, normal))
            normal = net.layer_norm(f"{path}.ln_2", x, self.epsilon)
            x = net.add(path, x, self.mlp(net, f"{path}.mlp", normal))
        return self.logits(net, x)

    def logits(self, net: Blocks, x: SSAValue) -> SSAValue:
        """A few of the last norm's gains are so large that they would magnify the LM head's
        rounding errors. The norm and the head each take their square root, which is exact."""
        gain, bias = (net.weight(f"ln_f.{role}", self.width) for role in ("weight", "bias"))
        root, over_root = (Weight("power", (gain * gain + 1e-6, power)) for power in (0.25, -0.25))
        affine = (net.constant("ln_f", each * over_root, self.width) for each in (gain, bias))
        normal = net.op("ln_f", llm.LayerNormOp, x, *affine, epsilon=self.epsilon)
        shape = self.vocabulary, self.width
        head = net.constant("lm_head", net.weight("lm_head.weight", *shape) * root, *shape)
        return net.op("lm_head", llm.LinearOp, normal, head)

    def attention(self, net: Blocks, path: str, layer: int, x: SSAValue) -> SSAValue:
        """The checkpoint has one projection for queries, keys and values. They are cut apart, so
        that each gets a range of its own."""
        weight, bias = conv1d_parameters(net, f"{path}.c_attn", self.width, 3 * self.width)
        heads = []
        for index, letter in enumerate("qkv"):
            module, run = f"{path}.{letter}_proj", (0, index * self.width, (index + 1) * self.width)
            y = project(net, module, x, weight.slice(*run), bias.slice(*run), self.width)
            heads.append(net.heads(module, y, self.heads))
        scale = (self.width // self.heads) ** -0.5 if self.scales_by_size else 1.0
        scale /= layer + 1 if self.scales_by_depth else 1
        mixed = net.attention(path, layer, *heads, scale=scale)
        return conv1d(net, f"{path}.c_proj", mixed, self.width)

    def mlp(self, net: Blocks, path: str, x: SSAValue) -> SSAValue:
        wide = conv1d(net, f"{path}.c_fc", x, self.mlp_width)
        active = net.op(path, llm.GeluOp, wide, approximate=self.gelu)
        return conv1d(net, f"{path}.c_proj", active, self.width)


def conv1d(net: Blocks, path: str, x: SSAValue, outputs: int) -> SSAValue:
    """transformers' Conv1D, which is a linear layer with its weight transposed."""
    return project(net, path, x, *conv1d_parameters(net, path, shape_of(x)[-1], outputs), outputs)


def conv1d_parameters(net: Blocks, path: str, inputs: int, outputs: int) -> tuple[Weight, Weight]:
    weight = net.weight(f"{path}.weight", inputs, outputs)
    return weight.transpose(), net.weight(f"{path}.bias", outputs)


def project(
    net: Blocks, path: str, x: SSAValue, weight: Weight, bias: Weight, outputs: int
) -> SSAValue:
    matrix = net.constant(path, weight, outputs, shape_of(x)[-1])
    return net.op(path, llm.LinearOp, x, matrix, net.constant(path, bias, outputs))


def read(settings: Settings) -> Gpt2:
    width, heads = settings.count("n_embd", limit=65_536), settings.count("n_head", limit=1024)
    if width % heads:
        raise settings.wrong("n_head", f"doesn't divide n_embd = {width}")
    if (activation := settings.text("activation_function")) not in GELUS:
        raise settings.wrong("activation_function", "is not implemented")
    if settings.flag("add_cross_attention"):
        raise settings.wrong("add_cross_attention", "is not implemented")
    return Gpt2(
        family="gpt2",
        layers=settings.count("n_layer", limit=1024),
        width=width,
        vocabulary=settings.count("vocab_size", limit=2**21),
        longest_context=settings.count("n_positions", limit=2**20),
        tied=settings.flag("tie_word_embeddings", default=True),
        heads=heads,
        mlp_width=settings.count("n_inner", limit=2**18, default=4 * width),
        epsilon=settings.positive("layer_norm_epsilon"),
        gelu=GELUS[activation],
        scales_by_size=settings.flag("scale_attn_weights", default=True),
        scales_by_depth=settings.flag("scale_attn_by_inverse_layer_idx"),
    )


def tensor_name(stored: str) -> str | None:
    """Old checkpoints have no prefix, and store each layer's causal mask beside its weights."""
    is_mask = re.search(r"\.attn\.(masked_)?bias$", stored)
    return None if is_mask else stored.removeprefix("transformer.")


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    read,
    defaults={"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "n_positions": 1024},
    tensor_name=tensor_name,
)
