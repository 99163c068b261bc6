"""A plugin with two entries: `encode` reads a source text, and `generate` attends to its keys."""

import numpy as np

from npuc.plugin import Blocks, Entry, Importer, ModuleOp, from_array, llm, ports

WIDTH, HEADS, TOKENS, LONGEST_SOURCE = 64, 2, 288, 48
SOURCE = (ports.Tokens(open="source", longest=LONGEST_SOURCE), ports.Positions(open="source"))
KEYS, VALUES = (ports.State(name=name, open="source") for name in ("source_keys", "source_values"))


def embedded(net, path):
    x = net.embedding(f"{path}.words", net.tokens, TOKENS, WIDTH)
    return net.add(path, x, net.embedding(f"{path}.places", net.positions, 64, WIDTH))


def heads(net, path, x):
    return net.heads(path, net.linear(path, x, WIDTH), HEADS)


def attended(net, path, x, *kept, **options):
    own = [heads(net, f"{path}.{letter}", x) for letter in "qkv"[: 3 - len(kept)]]
    mixed = net.attention(path, 0, *own, *kept, **options)
    x = net.add(path, x, net.linear(f"{path}.o", mixed, WIDTH))
    return net.op(path, llm.RmsNormOp, x, epsilon=1e-6)


def encoder(net):
    x = attended(net, "encoder.self", embedded(net, "encoder"), bidirectional=True)
    return net.returning(heads(net, "encoder.keys", x), heads(net, "encoder.values", x))


def decoder(net):
    kept = [net.state(port, HEADS, WIDTH // HEADS) for port in (KEYS, VALUES)]
    x = attended(net, "decoder.self", embedded(net, "decoder"))
    x = attended(net, "decoder.cross", x, *kept, bidirectional=True)
    return net.returning(net.linear("lm_head", x, TOKENS))


class Seeded(dict):
    def __missing__(self, name):
        rows = TOKENS if "words" in name or "lm_head" in name else WIDTH
        spread = 1 if "words" in name or "places" in name else 1.5 / WIDTH**0.5
        values = np.random.RandomState(len(self)).standard_normal((rows, WIDTH)) * spread
        return self.setdefault(name, from_array(values.astype(np.float32)))


def load(path):
    weights = Seeded()
    encode = Entry("encode", SOURCE, (KEYS, VALUES))
    return ModuleOp([encoder(Blocks(weights, encode)), decoder(Blocks(weights))])


TRANSLATOR = Importer("translator", lambda path: path.suffix == ".translator", load)
