"""Small functions that between them reach every kernel, at sizes that fill no tile or vector."""

import copy

import numpy as np

from npuc.ir.rewriting import functions
from npuc.ir.tensors import from_real, is_integer, shape_of
from npuc.ir.text import parse_module

U8 = "!qdq.q<u8, scale 0.03, offset -120>"
U16 = "!qdq.q<u16, scale 0.0001, offset -30000>"
CODES = {
    "u8": U8,
    "u16": U16,
    "s8": "!qdq.q<s8, scale 0.02, offset 3>",
    "s16": "!qdq.q<s16, scale 0.00005, offset 0>",
}
TABLE_ROWS = 45
# Heads, KV heads, head size, the cache's type, and its capacity.
ATTENTIONS = {
    "attention_f16": (9, 3, 64, "f16", 200),
    "attention_u8": (4, 4, 24, U8, 131),
    "attention_u16": (7, 1, 6, U16, 150),
    "attention_f32": (2, 1, 80, "f32", 140),
}
RINGS = {"ring_f16": (4, 2, 16, "f16", 150), "ring_u8": (2, 1, 8, U8, 9)}
RINGS["ring_ahead"] = (2, 1, 8, "f16", 40)
# Heads, KV heads, head size, more attributes, and the distances that have a bias.
WHOLE_TEXTS = {
    "texts_causal": (4, 2, 10, "", 0),
    "texts_plain": (3, 3, 32, ", bidirectional = true", 0),
    "texts_near": (4, 2, 10, ", bidirectional = true", 11),
    "texts_far": (2, 2, 7, ", bidirectional = true", 161),
}
ATTENTION_ROWS, RECURRENT_ROWS = 70, 7


def t(*shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def function(name, arguments, *lines):
    """The results are the lines that define a name beginning with `%y`."""
    results = {line.split(" =")[0]: line.rsplit(" : ", 1)[1] for line in lines if line[:2] == "%y"}
    signature = ", ".join(f"%{key}: {type_}" for key, type_ in arguments.items())
    types = ", ".join(results.values())
    body = "\n  ".join([*lines, f"func.return {', '.join(results)} : {types}"])
    return f"func.func @{name}({signature}) -> ({types}) {{\n  {body}\n}}\n"


def matrix(name, seed, outputs, inputs, format):
    values = f"random({seed}, [{outputs}, {inputs}], {inputs**-0.5:.3f})"
    if format != "f32":
        values = f'from_blocks(to_blocks({values}, "{format}"), "{format}", {inputs})'
    return f"%{name} = llm.weight {values} : {t(outputs, inputs)}"


def vector(name, width):
    return f"%{name} = llm.weight random(9, [{width}]) : {t(width)}"


def products(format):
    # Every count of rows that a tile can have, and tiles after the first.
    for rows in (*range(1, 10), 19):
        outputs, inputs = 23 + 7 * rows, 27 + 11 * rows
        yield function(
            f"linear_{format}_{rows}",
            {"x": t(rows, inputs)},
            matrix("w", rows, outputs, inputs, format),
            vector("b", outputs),
            f"%y = llm.linear %x, %w{', %b' * (rows % 2)} : {t(rows, outputs)}",
        )
    yield function(
        f"mlp_{format}",
        {"x": t(5, 70)},
        matrix("wg", 1, 41, 70, format),
        matrix("wu", 2, 41, 70, format),
        f"%g = llm.linear %x, %wg : {t(5, 41)}",
        f"%u = llm.linear %x, %wu : {t(5, 41)}",
        f"%y = llm.swiglu %g, %u : {t(5, 41)}",
    )
    for form in ("none", "tanh"):
        yield function(
            f"gelu_{format}_{form}",
            {"x": t(7, 33)},
            matrix("up", 1, 45, 33, format),
            matrix("down", 2, 9, 45, format),
            vector("b", 45),
            f"%u = llm.linear %x, %up{', %b' * (form == 'none')} : {t(7, 45)}",
            f'%active = llm.gelu %u {{approximate = "{form}"}} : {t(7, 45)}',
            f"%y = llm.linear %active, %down : {t(7, 9)}",
        )
    yield function(
        f"qkv_{format}",
        {"x": t(3, 33), "cos": t(3, 5), "sin": t(3, 5)},
        matrix("wq", 1, 20, 33, format),
        matrix("wk", 2, 10, 33, format),
        vector("b", 10),
        f"%y0 = llm.linear %x, %wq : {t(3, 20)}",
        f"%k = llm.linear %x, %wk, %b : {t(3, 10)}",
        f"%heads = llm.reshape %k : {t(3, 1, 10)}",
        f"%y1 = llm.rope %heads, %cos, %sin : {t(3, 1, 10)}",
    )
    for rows, slots, width in ((1, 3, 32), (23, 2, 21), (2, 1, 48)):
        by_slot, shares, indices = (rows, slots), t(rows, slots), t(rows, slots, element="i32")
        experts, hidden = "%at {experts = 5}", t(*by_slot, width)
        yield function(
            f"experts_{format}_{rows}",
            {"x": t(rows, 37), "scores": t(rows, 5), "hidden": hidden},
            *(
                matrix(name, seed, 5 * width, 37, format)
                for seed, name in enumerate(("gate", "up"))
            ),
            matrix("down", 3, 5 * 45, width, format),
            f"%best, %at = llm.top_k %scores {{k = {slots}}} : {shares}, {indices}",
            f"%g = llm.indexed_linear %x, %gate, {experts} : {hidden}",
            f"%u = llm.indexed_linear %x, %up, {experts} : {hidden}",
            f"%y0 = llm.swiglu %g, %u : {hidden}",
            f"%each = llm.indexed_linear %hidden, %down, {experts} : {t(*by_slot, 45)}",
            f"%y1 = llm.mix %each, %best : {t(rows, 45)}",
            f"%y2 = llm.pick %scores, %at : {shares}",
        )
    yield function(
        f"embedding_{format}",
        {"tokens": t(50, element="i32")},
        matrix("w", 3, TABLE_ROWS, 37, format),
        f"%y = llm.embedding %w, %tokens : {t(50, 37)}",
    )


def adapters():
    for rows, rank, shift in ((1, 16, ""), (7, 3, ", %shift"), (4, 21, "")):
        factors = {"down": (37, rank), "up": (rank, 45), "shift": (45,)}
        yield function(
            f"low_rank_{rank}",
            {"base": t(rows, 45), "x": t(rows, 37)},
            *(
                f"%{name} = llm.weight random(1, {[*shape]}, 0.2) : {t(*shape, element='f16')}"
                for name, shape in factors.items()
            ),
            f"%y = llm.low_rank %base, %x, %down, %up{shift} : {t(rows, 45)}",
        )


def extremes():
    """The largest codes, whose products would saturate 16 bits, and blocks of zeros."""
    for format, code in (("q8_0", 128), ("q4_0", 0), ("q4_0", 255)):
        block = [0, 60, *[code] * (32 if format == "q8_0" else 16)]  # 0x3C00 is 1.0
        values = f'from_blocks(values("uint8", {[block]}), "{format}", 32)'
        yield function(
            f"extreme_{format}_{code}",
            {"x": t(3, 1)},
            f"%signs = llm.weight {[[1.0] * 32, [-1.0] * 32, [0.0] * 32]} : {t(3, 32)}",
            f"%flat = llm.mul %x, %signs : {t(3, 32)}",
            f"%w = llm.weight {values} : {t(1, 32)}",
            f"%y = llm.linear %flat, %w : {t(3, 1)}",
        )


def by_row():
    for rows, width in ((1, 1), (3, 15), (101, 171)):
        both = t(rows, width)
        yield function(
            f"rows_{width}",
            {"a": both, "b": both, "heads": t(rows, 3, 2 * width)},
            vector("w", width),
            f"%y0 = llm.add %a, %b : {both}",
            f"%y1 = llm.rms_norm %y0, %w {{epsilon = 1.0e-05}} : {both}",
            f"%y2 = llm.rms_norm %heads {{epsilon = 0.5}} : {t(rows, 3, 2 * width)}",
            f"%y3 = llm.rope %heads, %a, %b : {t(rows, 3, 2 * width)}",
            f"%large = llm.weight 60.0 : {t()}",
            f"%gate = llm.mul %a, %large : {both}",
            f"%y4 = llm.swiglu %gate, %b : {both}",
            f"%y5 = llm.add %b, %b : {both}",
            f"%y6 = llm.layer_norm %y0, %w, %w {{epsilon = 1.0e-05}} : {both}",
            f"%y7 = llm.layer_norm %heads {{epsilon = 0.5}} : {t(rows, 3, 2 * width)}",
            f"%y8 = llm.gelu %y0 : {both}",
            f'%y9 = llm.gelu %gate {{approximate = "tanh"}} : {both}',
            f"%y10 = llm.tanh %a : {both}",
            f"%y11 = llm.sigmoid %a : {both}",
            f"%y12 = llm.mul %a, %b : {both}",
            f"%y13 = llm.mul %w, %a : {both}",
            f"%y14 = llm.add %a, %w : {both}",
            f"%y15 = llm.soft_cap %gate {{limit = 3.0}} : {both}",
        )
    for name, element in CODES.items():
        codes = t(3, 37, element=element)
        yield function(
            f"codes_{name}",
            {"x": t(3, 37), "codes": codes},
            vector("b", 37),
            f"%y0 = qdq.quantize %x : {codes}",
            f"%y1 = qdq.dequantize %codes : {t(3, 37)}",
            f"%y2 = qdq.dequantize_add %codes, %b : {t(3, 37)}",
        )
    sizes = ", ".join(f"[1.0e{power}]" for power in (-8, -7, -6, -5, -4, -2, 0, 2, 4))
    yield function(
        "halves",
        {"x": t(9, 37), "halves": t(9, 37, element="f16")},
        f"%sizes = llm.weight [{sizes}] : {t(9, 1)}",
        f"%scaled = llm.mul %x, %sizes : {t(9, 37)}",
        f"%y0 = llm.cast %scaled : {t(9, 37, element='f16')}",
        f"%y1 = llm.cast %halves : {t(9, 37)}",
    )


def primitives():
    cube = t(2, 3, 5)
    yield function(
        "primitives",
        {"x": cube, "column": t(3, 1), "other": t(5, 4)},
        *(
            f"%y{op} = llm.{op} %x, %column : {cube}"
            for op in ("add", "sub", "mul", "div", "maximum")
        ),
        *(f"%y{op} = llm.{op} %x : {cube}" for op in ("neg", "exp", "sigmoid")),
        *(f"%y{op} = llm.{op} %yexp : {cube}" for op in ("sqrt", "rsqrt")),
        *(f"%y{op} = llm.{op} %x {{axis = 1}} : {t(2, 1, 5)}" for op in ("sum", "mean", "max")),
        f"%ypow = llm.pow %ysigmoid, %column : {cube}",
        f"%ysoftmax = llm.softmax %x {{axis = -1}} : {cube}",
        f"%ymatmul = llm.matmul %x, %other : {t(2, 3, 4)}",
        f"%ytranspose = llm.transpose %x {{order = [2, 0, 1]}} : {t(5, 2, 3)}",
        f"%ymiddle = llm.slice %x {{axis = 1, start = 1, stop = 3}} : {t(2, 2, 5)}",
        f"%yflat = llm.reshape %ymiddle : {t(20)}",
        f"%ylast = llm.slice %x {{axis = 2, start = 2, stop = 5}} : {t(2, 3, 3)}",
        f"%yconcat = llm.concat %x, %ymiddle, %x {{axis = 1}} : {t(2, 8, 5)}",
        f"%matrix = llm.transpose %other {{order = [1, 0]}} : {t(4, 5)}",
        vector("b", 4),
        f"%ylinear = llm.linear %x, %matrix, %b : {t(2, 3, 4)}",
        f"%ysame = llm.reshape %x : {t(6, 5)}",
    )
    yield function(
        "wanted",
        {"x": t(3, 5)},
        f"%rows = llm.weight [2, 0, 2] : {t(3, element='i32')}",
        f"%extent = llm.weight [3, 0, 3] : {t(3, element='i32')}",
        f"%y = cpu.wanted_rows %x, %rows, %extent : {t(3, 5)}",
    )
    yield function(
        "causal",
        {"q": t(67, 4, 10), "k": t(67, 2, 10), "v": t(67, 2, 10)},
        f"%y = llm.attention %q, %k, %v : {t(67, 4, 10)}",
    )


def attentions():
    rows = ATTENTION_ROWS
    for name, (heads, kv_heads, size, element, capacity) in (ATTENTIONS | RINGS).items():
        window = f", window = {capacity}" if name in RINGS else ""
        window += ", soft_cap = 1.5" * name.endswith("u8")
        arguments = {
            "q": t(rows, heads, size),
            **dict.fromkeys("kv", t(rows, kv_heads, size)),
            "parents": t(rows, element="i32"),
            "extent": t(3, element="i32"),
            **({"ahead": t(rows, element="i32")} if name.endswith("ahead") else {}),
            "keys": t(kv_heads, size, capacity, element=element),
            "values": t(kv_heads, capacity, size, element=element),
        }
        keys, values = (
            t(kv_heads, *ends, element=element) for ends in ((size, rows), (rows, size))
        )
        yield function(
            name,
            arguments,
            f'%yk = cpu.cache_entries %k {{holds = "key"}} : {keys}',
            f'%yv = cpu.cache_entries %v {{holds = "value"}} : {values}',
            f"%y = cpu.attention %q, %yk, %yv, %{', %'.join([*arguments][3:])} "
            f"{{scale = 0.3{window}}} : {t(rows, heads, size)}",
        )


def whole_texts():
    rows = ATTENTION_ROWS
    for name, (heads, kv_heads, size, options, distances) in WHOLE_TEXTS.items():
        query, entries = t(rows, heads, size), t(rows, kv_heads, size)
        tree = {"parents": t(rows, element="i32"), "extent": t(3, element="i32")}
        bias = {"bias": t(heads, distances)} if distances else {}
        yield function(
            name,
            {"q": query, "k": entries, "v": entries} | tree | bias,
            f'%yk = cpu.cache_entries %k {{holds = "key"}} : {t(kv_heads, size, rows)}',
            f'%yv = cpu.cache_entries %v {{holds = "value"}} : {t(kv_heads, rows, size)}',
            f"%y = cpu.attention %q, %yk, %yv, %parents, %extent{', %bias' * len(bias)} "
            f"{{scale = 0.3{options}}} : {query}",
        )
    for rows in (1, 37):
        keys, values = t(2, 24, 150, element=U8), t(2, 150, 24, element="f16")
        yield function(
            f"cross_{rows}",
            {"q": (query := t(rows, 4, 24)), "keys": keys, "values": values, "mask": t(rows, 150)},
            f"%y = cpu.cross_attention %q, %keys, %values, %mask {{scale = 0.3}} : {query}",
        )


def recurrences():
    rows = RECURRENT_ROWS
    for taps, channels in ((2, 5), (4, 37)):
        x, past = t(rows, channels), t(1, taps - 1, channels)
        yield (
            f"func.func @carrying_conv_{taps}(%x: {x}, %taps: {t(taps, channels)}, %past: {past}, "
            f"%kept: {t(taps - 1, element='i32')}) -> ({x}, {past}) {{\n"
            f"  %y, %next = cpu.conv %x, %taps, %past, %kept : {x}, {past}\n"
            f"  func.return %y, %next : {x}, {past}\n}}\n"
        )
    for key_heads, key_size, heads, size in ((1, 3, 1, 5), (2, 19, 4, 35)):
        key, value, each = t(rows, key_heads, key_size), t(rows, heads, size), t(rows, heads)
        past = t(heads, key_size, size)
        yield (
            f"func.func @carrying_delta_{heads}(%q: {key}, %k: {key}, %v: {value}, %b: {each}, "
            f"%a: {each}, %rates: {t(heads)}, %gain: {t(size)}, %past: {past}, "
            f"%kept: {t(1, element='i32')}) -> ({value}, {past}) {{\n"
            "  %y, %next = cpu.delta_rule %q, %k, %v, %b, %a, %rates, %gain, %past, %kept "
            f"{{epsilon = 1.0e-06}} : {value}, {past}\n"
            f"  func.return %y, %next : {value}, {past}\n}}\n"
        )


TEXT = "".join(
    [
        *(text for format in ("q8_0", "q4_0", "f32") for text in products(format)),
        *extremes(),
        *adapters(),
        *by_row(),
        *primitives(),
        *attentions(),
        *whole_texts(),
        *recurrences(),
    ]
)


def random_inputs(function, random):
    return [
        random.integers(TABLE_ROWS, size=shape_of(argument), dtype=np.int32)
        if is_integer(argument)
        else from_real(random.normal(size=shape_of(argument)).astype(np.float32), argument)
        for argument in function.args
    ]


def with_step(inputs, parents, past):
    """An attention function's inputs, for this tree after so many cached entries."""
    padded = np.array([*parents, *[-1] * (ATTENTION_ROWS - len(parents))], np.int32)
    return [*inputs[:3], padded, np.array([len(parents), past, 0], np.int32), *inputs[5:]]


def with_texts(inputs, lengths):
    """The same, for texts of these lengths end to end."""
    starts = np.cumsum([0, *lengths])
    return with_step(inputs, [-1 if row in starts else row - 1 for row in range(starts[-1])], 0)


def calls():
    """Pairs of a function's name and its inputs."""
    random, found = np.random.default_rng(0), []
    for each in functions(parse_module(TEXT)):
        name, inputs = each.sym_name.data, random_inputs(each, random)
        if name.startswith("carrying"):
            counts = np.arange(len(inputs[-1]), dtype=np.int32)
            found += [(name, [*inputs[:-1], kept + counts]) for kept in (1, 4, RECURRENT_ROWS)]
            continue
        if name in WHOLE_TEXTS:
            lengths = ([1], [3, 1, 9], [ATTENTION_ROWS], [2, 66], [17, 35, 1, 16])
            found += [(name, with_texts(inputs, each)) for each in lengths]
            continue
        if name.startswith("cross"):
            for filled in (1, 64, 65, 150):
                mask = np.where(np.arange(150) < filled, 0, -16384) + 0 * inputs[3]
                found.append((name, [*inputs[:3], mask.astype(np.float32)]))
            continue
        if name.endswith("ahead"):
            for runs, past in (([1], 3), ([1, 9, 1, 4], 58), ([2, 67, 1], 30), ([35, 35], 200)):
                ahead = [left for run in runs for left in reversed(range(run))]
                inputs[5] = np.int32(np.pad(ahead, (0, ATTENTION_ROWS - len(ahead))))
                found.append((name, with_step(inputs, range(-1, len(ahead) - 1), past)))
            continue
        if name not in ATTENTIONS | RINGS:
            found.append((name, inputs))
            continue
        steps = [(1, 0), (1, 64), (5, 62), (16, 121), (17, 3), (70, 61)]
        steps += [(1, 341), (16, 1000), (70, 200)] if name in RINGS else [(1, ATTENTIONS[name][-1])]
        for rows, past in steps:
            tree = [int(random.integers(max(-1, row - 3), row)) for row in range(rows)]
            for parents in (range(-1, rows - 1), tree)[: min(rows, 2)]:
                found.append((name, with_step(inputs, parents, past)))
    return found


def rows_in_use(name, inputs, outputs):
    """The outputs less a step's spare rows, whose contents are not defined."""
    if name not in ATTENTIONS | RINGS | WHOLE_TEXTS:
        return outputs
    rows, (keys, values, result) = inputs[4][0], outputs
    return [keys[:, :, :rows], values[:, :rows], result[:rows]]


def places_in(value):
    """Each list or dictionary within it, with each of its keys."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places_in(child)


def damaged(table, chance):
    """Changes a table of kernel calls. A size changes wherever it stands, so shapes still agree."""
    function = chance.choice(table["functions"])
    places = [*places_in(function)]
    if chance.random() < 0.3:
        shapes = [holder[key] for holder, key in places if key == "shape" and holder[key]]
        old = chance.choice(chance.choice(shapes))
        new = chance.choice([1, old - 1, old + 1, old // 2, old * 2])
        for shape in shapes:
            shape[:] = [new if size == old else size for size in shape]
        return table
    for holder, key in chance.sample(places, chance.choice([1, 1, 2])):
        value = holder[key]
        alike = [h[k] for h, k in places if k == key and type(h[k]) is type(value)]
        near = [value + 1, value - 1, value * 2, value // 2] * 3 if type(value) is int else []
        wild = [0, -1, 2**24, 2**29, 2**31, 2**40, 1e300, "", None, [], {}]
        holder[key] = copy.deepcopy(chance.choice([*near, *chance.choices(alike, k=6), *wild]))
    return table
