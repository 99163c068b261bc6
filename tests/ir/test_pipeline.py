from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.passes import ModulePass

from npuc.ir import registry
from npuc.ir.diagnostics import InputError
from npuc.ir.pipeline import fingerprint, parse_pipeline, pipeline_text, with_plugins
from npuc.ir.plugins import NamedPipeline


class Idle(ModulePass):
    def apply(self, ctx, op):
        pass


@dataclass(frozen=True)
class Knobs(Idle):
    name = "knobs"
    count: int = 0
    sizes: tuple[int, ...] = (9,)
    rate: float | None = 0.5
    be_loud: bool = False
    mode: Literal["fast", "exact"] = "fast"
    label: str = ""
    file: Path | None = None


@dataclass(frozen=True)
class Needy(Idle):
    name = "needy"
    run_before = "dce"
    level: int


class Eager(Idle):
    name = "eager"
    run_after = "cse"


def tidy(times: int = 1):
    return ",".join(["cse"] * times)


@pytest.fixture(autouse=True, scope="module")
def definitions():
    with registry.loaded([]) as known:
        looping = NamedPipeline("loop", lambda: "cse,loop")
        for definition in (Knobs, Needy, Eager, NamedPipeline("tidy", tidy), looping):
            known.add(definition, "the test")
        yield


@pytest.mark.parametrize(
    "text",
    [
        "cse,knobs{count=1 sizes=2,3 be-loud=true}",
        "cse, knobs{count=1, sizes=2,3, be-loud}",
        " cse ,\n knobs { count = 1 , sizes = [2, 3] , be_loud } ,\n",
        "builtin.module(cse,knobs{count=1 sizes={2,3} be-loud})",
        "builtin.module( func.func(cse), knobs{be-loud count=1 sizes=[2 3]} )",
        "cse \\\n  knobs{count='1'; sizes=“2”,3 be-loud=True}  # a comment\r\n",
        "tidy,knobs{be-loud,count=1,sizes=2,3}",
    ],
)
def test_pipelines_parse_as_people_type_them(text):
    first, second = parse_pipeline(text)
    assert (first.name, second) == ("cse", Knobs(count=1, sizes=(2, 3), be_loud=True))


def test_options_take_their_declared_types():
    (found,) = parse_pipeline("knobs{rate=1e-3 label=007 file=../a.toml mode=exact}")
    assert found == Knobs(rate=0.001, label="007", file=Path("../a.toml"), mode="exact")
    assert pipeline_text(parse_pipeline("tidy{times=2},knobs{count=0}")) == "cse,cse,knobs"
    assert parse_pipeline("") == parse_pipeline("builtin.module()") == []


@settings(max_examples=100)
@given(
    st.builds(
        Knobs,
        count=st.integers(),
        sizes=st.lists(st.integers()).map(tuple),
        rate=st.none() | st.floats(allow_nan=False),
        be_loud=st.booleans(),
        label=st.text() | st.sampled_from(["be-loud", "none", 'a "b" \\', "#1"]),
        file=st.none() | st.sampled_from(["none", "a b", "é,{}"]).map(Path),
    )
)
def test_printed_pipelines_parse_back(step):
    assert parse_pipeline(pipeline_text([step, step])) == [step, step]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("cse,fuse-rms", "did you mean 'fuse-rmsnorm'"),
        ("zzzzzz", "--list-passes"),
        ("knobs{cuont=1}", "did you mean 'count'"),
        ("cse{x=1}", "'cse' takes no options"),
        ("knobs{count=1.5}", "takes integer, not '1.5'"),
        ("knobs{count}", "takes integer, not nothing"),
        ("knobs{mode=slow}", "takes fast|exact, not 'slow'"),
        ("knobs{count=1 count=2}", "given twice"),
        ("needy", "write needy{level=<integer>}"),
        ("knobs{count=1", "'{' in the pipeline is never closed"),
        ("builtin.module(cse", "'(' in the pipeline is never closed"),
        ('knobs{label="a}', "quotation mark"),
        ("knobs(count=1)", "options go in braces"),
        ("cse)", "found ')'"),
        ("loop", "contains itself"),
        ("fuse-rmsnorm{epsilon=-1}", "epsilon must be from 0 to 1"),
    ],
)
def test_a_slip_is_named(text, named):
    with pytest.raises(InputError) as caught:
        parse_pipeline(text)
    assert named in str(caught.value)
    assert "^" in str(caught.value)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"{}()[],= \"'\\#\n", "knobs", "sizes", "1", "any"])).map("".join))
def test_any_text_parses_or_is_refused(text):
    try:
        passes = parse_pipeline(text)
    except InputError:
        return
    assert parse_pipeline(pipeline_text(passes)) == passes


def test_plugins_take_their_places():
    base = parse_pipeline("cse,dce,cse")
    assert pipeline_text(with_plugins(base)) == "cse,eager,dce,cse"
    edited = with_plugins(base, ["needy{level=1},knobs"], ["eager=clean-up"], ["dce=tidy"])
    assert pipeline_text(edited) == "knobs,cse,clean-up,eager,needy{level=1},dce,cse,cse"
    assert with_plugins(edited) == edited
    with pytest.raises(InputError, match="did you mean 'dce'"):
        with_plugins(base, after=["dec=knobs"])
    with pytest.raises(InputError, match="must be PASS=PIPELINE"):
        with_plugins(base, after=["knobs{count=1}"])


def test_a_plugin_with_no_place_in_this_pipeline_is_left_out_with_a_warning(capsys):
    assert pipeline_text(with_plugins(parse_pipeline("dce"))) == "dce"
    assert "'eager' is left out: it runs after 'cse'" in capsys.readouterr().err


def test_the_fingerprint_follows_the_files_that_options_name(tmp_path):
    passes, seen = [Knobs(file=tmp_path)], []
    for contents in ("a", "b", "a"):
        (tmp_path / "adapter").write_text(contents)
        seen.append(fingerprint(passes))
    assert seen[0] == seen[2] != seen[1]
