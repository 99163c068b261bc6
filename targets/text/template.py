"""A chat template as the syntax tree that `template.c` runs. Jinja itself parses it.

Nothing of the template is run here. A node is a list: its kind, and then its parts.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateSyntaxError, nodes

from npuc.importers.tokenizers.chat_sandbox import environment
from npuc.targets.text.words import NotReproducibleError

_Tree: TypeAlias = list[Any]
_NEEDED = object()
_UNDEFINED = ["undefined"]

# What filters.c has, with the parameters after the subject and their defaults.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in [
            "itself",
            "string",
            "length",
            "items",
            "keys",
            "values",
            "list",
            "first",
            "last",
        ]
    },
    **{name: {} for name in ["reverse", "upper", "lower", "capitalize"]},
    **{name: {"chars": None} for name in ("strip", "lstrip", "rstrip")},
    **{name: {"part": _NEEDED} for name in ("startswith", "endswith", "find")},
    "split": {"sep": None, "maxsplit": -1},
    "replace": {"old": _NEEDED, "new": _NEEDED, "count": None},
    "default": {"default_value": "", "boolean": False},
    "get": {"key": _NEEDED, "default": None},
    "join": {"d": "", "attribute": None},
    "dictsort": {"case_sensitive": False},
    "sort": {"case_sensitive": False, "attribute": None},
    "tojson": {"ensure_ascii": False, "indent": None, "separators": None, "sort_keys": False},
}
_FILTERS = {"trim": "strip", "safe": "itself", "count": "length", "d": "default"} | {
    name: name
    for name in [
        "string",
        "length",
        "items",
        "list",
        "first",
        "last",
        "reverse",
        "upper",
        "lower",
        "capitalize",
        "replace",
        "default",
        "join",
        "dictsort",
        "sort",
        "tojson",
    ]
}
_METHODS = [
    "items",
    "keys",
    "values",
    "get",
    "upper",
    "lower",
    "capitalize",
    "strip",
    "lstrip",
    "rstrip",
    "startswith",
    "endswith",
    "find",
    "split",
    "replace",
]
_PLAIN_TESTS = [
    "defined",
    "undefined",
    "true",
    "false",
    "none",
    "boolean",
    "integer",
    "number",
    "float",
    "string",
    "mapping",
    "iterable",
    "sequence",
    "odd",
    "even",
]
_COMPARISONS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "in", "sameas")},
    **{"equalto": "eq", "==": "eq", "!=": "ne", "lteq": "le", "gteq": "ge"},
    **{"lessthan": "lt", "greaterthan": "gt", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"},
}
_OPERATORS = {"+": "+", "-": "-", "*": "*", "%": "%", "//": "/"}
_MISSING_NAMES = ("cycler", "joiner", "lipsum", "caller", "varargs", "kwargs", "self")


def template_tree(template: str) -> _Tree:
    try:
        return _block(environment().parse(template).body)
    except TemplateSyntaxError as error:
        raise NotReproducibleError(
            f"the chat template, which Jinja cannot read (line {error.lineno}: {error.message})"
        ) from None
    except RecursionError:
        raise NotReproducibleError("a chat template that is nested so deeply") from None


def _refuse(node: nodes.Node, what: str) -> NoReturn:
    raise NotReproducibleError(f"{what} on line {node.lineno} of the chat template")


def _block(body: Iterable[nodes.Node]) -> _Tree:
    return ["block", *map(_statement, body)]


def _statement(node: nodes.Node) -> _Tree:
    match node:
        case nodes.Output():
            return ["block", *(["write", _value(each)] for each in node.nodes)]
        case nodes.If():
            tree = _block(node.else_)
            for branch in reversed([node, *node.elif_]):
                tree = ["if", _value(branch.test), _block(branch.body), tree]
            return tree
        case nodes.For(recursive=False):
            head = [_value(node.target), _value(node.iter), _value(node.test, True)]
            return ["for", *head, _block(node.body), _block(node.else_)]
        case nodes.Assign():
            return ["set", _value(node.target), _value(node.node)]
        case nodes.AssignBlock(filter=None):
            return ["set", _value(node.target), ["capture", _block(node.body)]]
        case nodes.Macro():
            lacking = [_UNDEFINED] * (len(node.args) - len(node.defaults))
            defaults = [*lacking, *map(_value, node.defaults)]
            return ["macro", node.name, [a.name for a in node.args], defaults, _block(node.body)]
        case nodes.Break() | nodes.Continue():
            return [type(node).__name__.lower()]
    _refuse(node, f"this {type(node).__name__} statement")


def _apply(name: str, *arguments: _Tree) -> _Tree:
    return ["apply", name, *arguments]


def _value(node: nodes.Node | None, otherwise: Any = None) -> _Tree:
    match node:
        case None:
            return ["const", otherwise]
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            if isinstance(value, float) or "\0" in str(value):
                _refuse(node, f"the constant {value!r}")
            return ["const", value]
        case nodes.Name():
            if node.name in _MISSING_NAMES and node.ctx == "load":
                _refuse(node, f"'{node.name}'")
            return ["name", node.name]
        case nodes.NSRef():
            return _apply("item", ["name", node.name], ["const", node.attr])
        case nodes.Getattr():
            return _apply("item", _value(node.node), ["const", node.attr])
        case nodes.Getitem(arg=nodes.Slice(start=start, stop=stop, step=step)):
            return _apply("slice", *map(_value, (node.node, start, stop, step)))
        case nodes.Getitem():
            return _apply("item", _value(node.node), _value(node.arg))
        case nodes.List() | nodes.Tuple():
            return ["list", *map(_value, node.items)]
        case nodes.Dict():
            return [
                "map",
                *(_value(part) for pair in node.items for part in (pair.key, pair.value)),
            ]
        case nodes.CondExpr():
            other = _value(node.expr2) if node.expr2 else _UNDEFINED
            return ["if", _value(node.test), _value(node.expr1), other]
        case nodes.And() | nodes.Or():
            return [node.operator, _value(node.left), _value(node.right)]
        case nodes.Not():
            return _apply("not", _value(node.node))
        case nodes.Neg():
            return _apply("-", ["const", 0], _value(node.node))
        case nodes.BinExpr() if node.operator in _OPERATORS:
            return _apply(_OPERATORS[node.operator], _value(node.left), _value(node.right))
        case nodes.Concat():
            return _apply(
                "join", ["list", *map(_value, node.nodes)], ["const", ""], ["const", None]
            )
        case nodes.Compare():
            return _comparison(node)
        case nodes.Filter() | nodes.Test() | nodes.Call() if node.dyn_args or node.dyn_kwargs:
            _refuse(node, "an argument with '*'")
        case nodes.Test():
            return _apply(_test(node, node.name, node.args), *map(_value, (node.node, *node.args)))
        case nodes.Filter():
            return _filter(node)
        case nodes.Call():
            return _call(node)
    _refuse(node, f"the operator '{getattr(node, 'operator', type(node).__name__)}'")


def _comparison(node: nodes.Compare) -> _Tree:
    lefts = [node.expr, *(operand.expr for operand in node.ops)]
    links = []
    for left, right in zip(lefts, node.ops, strict=False):
        name = _COMPARISONS[right.op.removeprefix("not")]
        link = _apply(f"is {name}", _value(left), _value(right.expr))
        links.append(_apply("not", link) if right.op == "notin" else link)
    return functools.reduce(lambda first, second: ["and", first, second], links)


def _test(node: nodes.Node, name: str, arguments: Sequence[nodes.Node]) -> str:
    if name in _PLAIN_TESTS and not arguments:
        return f"is {name}"
    if name not in _COMPARISONS or len(arguments) != 1:
        _refuse(node, f"the test '{name}'")
    return f"is {_COMPARISONS[name]}"


def _arguments(
    node: nodes.Node, name: str, given: Sequence[nodes.Node], named: Sequence[Any] = ()
) -> list[_Tree]:
    """One for each of the function's parameters."""
    parameters = _FUNCTIONS[name]
    values = dict(zip(parameters, given, strict=False)) | {each.key: each.value for each in named}
    needed = {key for key, default in parameters.items() if default is _NEEDED}
    is_ambiguous = name == "sort" and given  # Jinja's first parameter is `reverse`
    if (
        len(values) != len(given) + len(named)
        or not needed <= values.keys() <= parameters.keys()
        or is_ambiguous
    ):
        _refuse(node, f"these arguments to '{name}'")
    return [_value(values.get(key), default) for key, default in parameters.items()]


def _filter(node: nodes.Filter) -> _Tree:
    subject, given = _value(node.node), list(node.args)
    if node.name in _FILTERS:
        name = _FILTERS[node.name]
        return _apply(name, subject, *_arguments(node, name, given, node.kwargs))
    kind = node.name.removesuffix("attr")
    match node.name, given, node.kwargs:
        case "map", [], [nodes.Keyword(key="attribute")]:
            return _apply("map", subject, _value(node.kwargs[0].value), ["const", "itself"])
        case "map", [nodes.Const(value=name), *rest], _ if name in _FILTERS:
            more = _arguments(node, _FILTERS[name], rest, node.kwargs)
            return _apply("map", subject, ["const", None], ["const", _FILTERS[name]], *more)
        case _, _, [] if kind in ("select", "reject"):
            path = _value(given.pop(0) if kind != node.name and given else None)
            test = _test(node, getattr(given[0], "value", "?"), given[1:]) if given else "itself"
            return _apply(kind, subject, path, ["const", test], *map(_value, given[1:]))
    _refuse(node, f"the filter '{node.name}'")


def _call(node: nodes.Call) -> _Tree:
    given = [_value(argument) for argument in node.args]
    named = ["map", *(part for k in node.kwargs for part in (["const", k.key], _value(k.value)))]
    match node.node, len(given):
        case nodes.Getattr(node=subject, attr=name), _:
            if name not in _METHODS:
                _refuse(node, f"the method '{name}'")
            return _apply(name, _value(subject), *_arguments(node, name, node.args, node.kwargs))
        case nodes.Name(name="raise_exception" | "strftime_now" as name), 1:
            return _apply(name, *given)
        case nodes.Name(name="range"), 1 | 2 | 3:
            bounds = [["const", 0], *given] if len(given) == 1 else given
            return _apply("range", *[*bounds, ["const", 1]][:3])
        case nodes.Name(name="namespace" | "dict" as name), count:
            if count:
                _refuse(node, f"an unnamed argument to '{name}'")
            return ["namespace", named] if name == "namespace" else named
    return ["call", _value(node.node), ["list", *given], named]
