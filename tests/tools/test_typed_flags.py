import typing

import pytest

import npuc
from npuc.ir.options import declared
from npuc.tools.compiling.compile import ALL_OPTIONS
from npuc.tools.compiling.typed_flags import CompileFlags

FLAGS = declared(*ALL_OPTIONS)


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    return set().union(*map(literals, typing.get_args(annotation)))


def test_every_flag_has_a_type_with_its_choices():
    typed = {name: literals(kind) for name, kind in CompileFlags.__annotations__.items()}
    assert typed == {name: set(field.choices or ()) for name, field in FLAGS.items()}


@pytest.mark.parametrize("option", [{"context": "64"}, {"pin": "rope=cpu"}, {"gate": "no"}])
def test_a_value_of_the_wrong_type_is_refused_by_name(tmp_path, option):
    with pytest.raises(npuc.InputError, match=f"the option {next(iter(option))} must be"):
        npuc.compile(tmp_path / "model", tmp_path / "bundle", soc="SM8650", **option)
