"""Schemas as Pydantic and people write them. The jsonschema package judges what comes out."""

import datetime
import enum
import itertools
import json
import socket

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npuc
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.tools.assistant import constraints
from npuc.tools.assistant.brief import Brief, Terms
from npuc.tools.running.prompts import encode_prompt
from npuc.tools.running.settings import Settings
from tests.assistants import TEMPLATES, reply_of, speaking, written
from tests.commands import npuc as command
from tests.commands import refusal, succeeds
from tests.targets.text.test_tokenizer import WORDS, sentencepiece

# As Qwen3.5's, which writes None, True and False as Python does.
PYTHONIC = TEMPLATES["xml"].replace(
    "value if value is string else value | tojson",
    "value | tojson if value is iterable and value is not string else value",
)
FORMS = TEMPLATES | {"pythonic": PYTHONIC}
BIG = 2**53 + 1
SHORT, DIGIT = {"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 0, "maximum": 9}


class Version(enum.Enum):
    OLD, NEW = "3.9", "3.10"


class Order(pydantic.BaseModel):
    zip: str | None = None
    version: Version | None = None
    code: str | None = pydantic.Field(None, pattern=r"^\d{3}$|x", alias="area code")
    day: datetime.date | None = None
    count: int | None = None
    tags: str | list[int] = ""
    gift: bool | None = None


def tool(schema, **more):
    return [{"name": "f", "parameters": schema, **more}]


def record(required=(), **properties):
    return {"properties": properties, "required": [*required], "additionalProperties": False}


def mask_allows(model, tokens, **settings):
    settings, tokens = Settings(**settings), [*tokens, min(model.tokenizer.stop_tokens)]
    mask = model._mask(encode_prompt("?", model.tokenizer, settings, 512).brief)
    masks = (mask(tokens[:count]) for count in range(len(tokens)))
    return all(
        bits is None or int.from_bytes(bits, "little") >> token & 1
        for bits, token in zip(masks, tokens, strict=True)
    )


@pytest.mark.parametrize("style", ["xml", "pythonic", "tagged", "nested", "python"])
def test_a_value_keeps_its_type_and_the_mask_allows_the_templates_spelling(loaded, style):
    model, schema = speaking(loaded, FORMS[style]), Order.model_json_schema()
    texts = ["94107", "3.10", "12,345", "true", "[1]", '"a"', " 7", "", "1e3", "a\nb"]
    orders = [{"zip": text} for text in texts] + [
        {"zip": None, "version": "3.10", "area code": "415", "day": "2024-02-29", "count": 5},
        {"area code": "1x1", "count": None, "tags": [1, 2], "gift": True},
        {"tags": "12", "gift": None},
    ]
    for order in orders:
        tokens = written(model, [("f", order)])
        (call,) = reply_of(model, tokens, tools=tool(schema)).finish().tool_calls
        assert json.dumps(call["arguments"]) == json.dumps(order)
    for order in (orders[0], orders[7], *orders[-3:]):
        assert mask_allows(model, written(model, [("f", order)]), tools=tool(schema, strict=True))
    for order in ({"area code": "41"}, {"day": "2023-02-30"}, {"version": "3.1"}):
        tokens = written(model, [("f", order)])
        assert not mask_allows(model, tokens, tools=tool(schema, strict=True))


def test_tags_quote_the_strings_at_any_depth(loaded):
    model, tree = speaking(loaded, FORMS["nested"]), {"$ref": "#/$defs/tree"}
    branches = record(["name"], name=SHORT, kids={"type": "array", "items": tree})
    pair = {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2}
    schema = record(tree=tree, pair=pair, free={"type": "object"}, one={"const": [{"k": "v"}]})
    tools = tool(schema | {"$defs": {"tree": {"type": "object"} | branches}}, strict=True)
    for arguments, fits in [
        ({"tree": {"name": '"}', "kids": [{"name": "", "kids": []}, {"name": "a\\"}]}}, True),
        ({"pair": ["a,b", 1], "free": {"x": ["y", 1.5, None, {}]}, "one": [{"k": "v"}]}, True),
        ({"tree": {"name": "a", "kids": [{"name": "long"}]}}, False),
        ({"pair": ["a"]}, False),
        ({"one": [{"k": "w"}]}, False),
    ]:
        tokens = written(model, [("f", arguments)])
        assert mask_allows(model, tokens, tools=tools) == fits
        if fits:
            assert (
                reply_of(model, tokens, tools=tools).finish().tool_calls[0]["arguments"]
                == arguments
            )
    in_json = written(speaking(loaded, FORMS["tagged"]), [("f", {"pair": ["a", 1]})])
    assert not mask_allows(speaking(loaded, FORMS["nested"]), in_json, tools=tools)


@pytest.mark.parametrize(
    ("name", "real", "unreal"),
    [
        ("date", ["2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        ("date-time", ["2024-02-29T23:59:59.5+01:00"], ["2024-01-01T10:00:60Z"]),
        ("time", ["10:00:00Z"], ["10:00:60Z"]),
    ],
)
def test_only_real_days_and_times_are_allowed(loaded, name, real, unreal):
    model, schema = speaking(loaded, FORMS["xml"]), {"type": "string", "format": name}
    for text in real + unreal:
        assert mask_allows(model, f'"{text}"'.encode(), json_schema=schema) == (text in real)
    for text in real:
        assert not reply_of(model, f'"{text}"'.encode(), json_schema=schema).finish().fault


THREE = {"a": DIGIT, "b": SHORT, "c": DIGIT}
ROOTS = [
    {"$ref": "#/$defs/args", "$defs": {"args": record("b", **THREE)}},
    {"allOf": [{"properties": THREE, "required": ["a"]}, {"required": ["c"]}]},
    record(**THREE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"oneOf": [record("a", a={"const": 1}, b=SHORT), record("a", a={"const": 2}, c=DIGIT)]},
    record(**THREE) | {"anyOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
    record(**THREE) | {"minProperties": 2},
    record(**THREE) | {"maxProperties": 1},
    record(**THREE) | {"dependentRequired": {"c": ["a"], "a": ["b"]}},
    record(**THREE) | {"not": {"required": ["a", "c"]}},
    {"additionalProperties": DIGIT, "required": ["a"], "maxProperties": 2},
]


@pytest.mark.parametrize("style", ["xml", "hermes"])
@pytest.mark.parametrize("schema", ROOTS, ids=lambda schema: "-".join(schema)[-30:])
def test_a_forced_call_may_have_just_the_members_that_its_schema_allows(loaded, style, schema):
    model, validator = speaking(loaded, FORMS[style]), jsonschema.Draft202012Validator(schema)
    members = {"a": 1, "b": "x", "c": 3}.items()
    for chosen in (c for count in range(4) for c in itertools.combinations(members, count)):
        tokens = written(model, [("f", dict(chosen))])
        allowed = mask_allows(model, tokens, tools=tool(schema), tool_choice="f")
        assert allowed == validator.is_valid(dict(chosen)), chosen


LEAVES = st.sampled_from(
    [
        SHORT,
        DIGIT,
        {"type": ["boolean", "null"]},
        {"enum": ["1", 1.5, None, BIG]},
        {"const": "<|end|>"},
        {"type": "string", "pattern": r"^\p{Nd}\d$"},
        {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 1},
    ]
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(lambda *each: {"anyOf": [*each]}, inner, inner)
        | st.builds(lambda item: {"type": "array", "items": item, "maxItems": 2}, inner)
        | st.builds(lambda x: {"type": "object", "minProperties": 1} | record(x=x, y=DIGIT), inner)
    ),
    max_leaves=3,
)


NUMBERS = st.sampled_from([0, -1, 1, 1.0, 2.5, 10, 120, -0.25, BIG, BIG - 1])
DOCUMENTS = st.recursive(
    NUMBERS | st.sampled_from([None, True, False, "", "1", "é\0", "ab1😀"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=4,
)
RULES = st.recursive(
    st.sampled_from([*ROOTS, SHORT, DIGIT, {"pattern": r"b\d"}, {"minItems": 2}, False])
    | st.dictionaries(st.sampled_from(["minimum", "exclusiveMaximum", "const"]), NUMBERS)
    | st.builds(lambda values: {"enum": values}, st.lists(DOCUMENTS, max_size=3)),
    lambda inner: (
        st.dictionaries(st.sampled_from(["not", "items", "additionalProperties"]), inner)
        | st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "prefixItems"]), st.lists(inner, min_size=1)
        )
    ),
    max_leaves=4,
)


@given(RULES.filter(lambda rule: "$ref" not in str(rule)), st.lists(DOCUMENTS, max_size=5))
def test_the_library_judges_a_reply_as_jsonschema_does(schema, documents):
    for document in documents:
        (brief := Brief(Terms(json_schema=json.dumps(schema)))).hear(json.dumps(document))
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(document)
        assert (brief.hear(None).fault is None) == is_valid


@pytest.mark.extended
@given(first=VALUES, second=VALUES, style=st.sampled_from([*FORMS]), seed=st.integers(0, 99))
def test_whatever_the_model_picks_fits(loaded, first, second, style, seed):
    schema = record("a", a={"$ref": "#/$defs/a"}, b=second) | {"$defs": {"a": first}}
    settings = {"tools": tool(schema), "tool_choice": "f", "temperature": 3, "seed": seed}
    (call,) = speaking(loaded, FORMS[style]).generate("?", **settings).tool_calls
    plain = json.loads(json.dumps(schema).replace("\\\\p{Nd}", "\\\\d"))
    jsonschema.validate(call["arguments"], plain)


@pytest.mark.parametrize(
    "value", [BIG, -(10**30), "<|end|>", "a<|turn|>b", {"<|end|>": [BIG, "é"]}], ids=str
)
def test_a_constant_comes_out_exactly(loaded, value):
    model = speaking(loaded, FORMS["hermes"])
    for schema in ({"enum": [value]}, {"type": "object"} | record("x", x={"const": value})):
        got = json.loads(model.generate("?", json_schema=schema).text)
        assert got == (value if "enum" in schema else {"x": value})


def test_run_takes_openais_wrapper_and_never_ends_well_on_a_part(assistant):
    ask = ("run", assistant, "--prompt", "?", "--json-schema")
    long = {"name": "a", "strict": True, "schema": {"const": "x" * 300}}
    wrapped = json.dumps({"type": "json_schema", "json_schema": long})
    assert json.loads(succeeds(*ask, wrapped).out) == "x" * 300
    assert "at its limit of tokens" in refusal(*ask, wrapped, "--max-tokens", "9", status=1)
    assert "a full context" in refusal(*ask, json.dumps({"const": "x" * 600}), status=1)
    assert command(*ask[:2], ask[-1], wrapped, "--max-tokens", "9", stdin="?\n").status == 1
    assert "'name' is not a keyword" in refusal(*ask, '{"name": "string", "age": "integer"}')


def test_a_reply_that_gets_past_the_mask_is_still_refused(loaded):
    model, strict = speaking(loaded, FORMS["xml"]), tool(record("a", a=DIGIT), strict=True)
    for tokens, settings, cause in [
        (b"10", {"json_schema": DIGIT}, "greater than the maximum"),
        (b'"a', {"json_schema": SHORT}, "not JSON"),
        (b'"' + b"a" * 60 + b'!"', {"json_schema": {"pattern": "^(a+)+$"}}, "does not match"),
        (written(model, [("f", {"a": 10})]), {"tools": strict}, "in the call of 'f', at \\$.a"),
        (b"<call>\n<function=f>", {"tools": strict}, "unfinished"),
        (b"no", {"tools": strict, "tool_choice": "f"}, "unfinished"),
    ]:
        with pytest.raises(npuc.RefusalError, match=cause):
            reply_of(model, tokens, **settings).finish()
    for text, schema in [
        (b"0.07", {"multipleOf": 0.01}),
        (b"0.5", {"minimum": 0, "exclusiveMinimum": True}),
        (b'[1, "a"]', {"items": [DIGIT, SHORT]}),
    ]:
        assert reply_of(model, text, json_schema=schema).finish().fault is None
    with pytest.raises(npuc.RefusalError, match="at a stop string"):
        model.generate("?", json_schema={"const": "a;b"}, stop=";")


@pytest.mark.extended
def test_certain_text_takes_its_usual_tokens_and_no_added_space(loaded):
    tokenizer = Tokenizer(json.dumps(sentencepiece(prefix=True)), end_tokens=(0,))
    text = json.dumps(" ".join(WORDS[:6]) + "😀", ensure_ascii=False)
    brief, tokens = Settings(json_schema={"const": json.loads(text)}).brief(), []
    mask = loaded[0]._constraints.mask(tokenizer, tokenizer.size, brief)
    while 0 not in tokens:
        tokens.append(int.from_bytes(mask(tokens), "little").bit_length() - 1)
    assert tokenizer.decode(tokens[:-1]) == text
    assert len(tokens) <= len(tokenizer.encode(text)) + 1 < len(text.encode())


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): DIGIT}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(1000), "limit of 128 levels"),
        ({"properties": {str(n): {} for n in range(20_000)}}, "limit of 500 properties"),
        ({"anyOf": [{}] * 6000}, "limit of 5,000 subschemas"),
        ({"enum": [*range(100_000)]}, "bytes"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"$ref": "#/$defs/none"}, "leads to nothing"),
        ({"if": {"required": ["a"]}, "then": False}, "'if' is not supported"),
        ({"properties": {"a": {"uniqueItems": True}}}, "'uniqueItems' is not supported"),
        ({"required": "a"}, "required"),
        (record("a", a=False), "no value"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(loaded, schema, cause):
    model, schema = speaking(loaded, FORMS["xml"]), {"type": "object"} | schema
    for settings in ({"json_schema": schema}, {"tools": tool(schema), "tool_choice": "f"}):
        with pytest.raises(npuc.InputError, match=cause):
            model.stream("?", **settings)


@pytest.mark.parametrize("style", ["xml", "hermes"])
@pytest.mark.extended
def test_a_schema_at_the_limits_is_enforced(loaded, style):
    model, schema = speaking(loaded, FORMS[style]), record(**{f"p{n}": DIGIT for n in range(500)})
    tokens = written(model, [("f", {"p3": 1, "p499": 2})])
    assert mask_allows(model, tokens, tools=tool(schema), tool_choice="f")


def test_a_remote_reference_is_never_fetched(loaded):
    model = speaking(loaded, FORMS["xml"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = record("a", a={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(npuc.InputError, match="leads to nothing"):
            model.stream("?", json_schema=schema)
        reply = reply_of(model, written(model, [("f", {"a": 1})]), tools=tool(schema)).finish()
        assert reply.tool_calls[0]["arguments"] == {"a": 1}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.extended
def test_a_schema_that_takes_too_long_is_stopped_and_the_next_is_served(loaded):
    model = speaking(loaded, FORMS["hermes"])
    forks = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    slow = {"$ref": "#/$defs/0", "$defs": forks | {"40": DIGIT}}
    with pytest.raises(npuc.InputError, match=f"limit of {constraints.CPU_SECONDS} seconds"):
        reply_of(model, b"10", json_schema=slow).finish()
    assert model.generate("?", json_schema=chain(100)).text.isdigit()
