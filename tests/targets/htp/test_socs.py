"""The table of chips against the backend, and the ways that people name them."""

import pytest

from npuc.dialects.qnn.builder import make_node as node
from npuc.ir.diagnostics import InputError
from npuc.targets.htp.backend import Backend
from npuc.targets.socs import SOCS, find_soc, socs_named, version_caveat
from tests.targets.htp.graphs import graph, needs_backend, output, tensor

KINDS = {(soc.arch, soc.vtcm_mb, soc.has_float): soc for soc in SOCS}


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *[("SM7675", 70), ("sm8750p", 69), ("SA8397P", 72), ("QCS6490", 93), ("SC8280XP", 37)],
        *[("Snapdragon® 7s Gen 3", 73), ("7+ gen 2", 54), ("X2 Elite", 88), ("IQ-9075", 77)],
        *[("SM8850-AD", 87), ("8 Elite for Galaxy", 69), ("SXR2230P", 53), ("sd888", 30)],
        *[("X1E80100", 60), ("X1P64100", 60), ("X Plus", 60), ("X1P-42-100", 120)],
        *[("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU", 60), ("X2E-88-100", 88)],
    ],
)
def test_a_chip_is_found_by_any_of_its_names(name, model):
    assert find_soc(name).model == model


def test_no_two_chips_share_a_name():
    for soc in SOCS:
        assert find_soc(soc.name) == find_soc(soc.product or soc.name) == soc


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SN8650", "did you mean 'SM8650'"),
        ("SM8250", "has no HTP"),
        ("SM8751", "help: `npuc socs`"),
    ],
)
def test_another_chip_is_never_suggested(name, words):
    with pytest.raises(InputError, match=words):
        find_soc(name)


def test_a_version_says_how_its_chips_differ():
    assert socs_named("v73")[0].name == "SM8550"
    floats, vtcm = version_caveat("HTP v73").notes
    assert ("SM8735" in floats, "SM8735" in vtcm, "SM7635" in vtcm) == (True, False, True)
    assert version_caveat("v75") is version_caveat("SM8550") is None


@needs_backend
@pytest.mark.extended
@pytest.mark.parametrize("soc", KINDS.values(), ids=lambda soc: soc.name)
def test_the_backend_says_the_same_of_a_chip(soc, tmp_path):
    x, half = tensor("x", "u8", (8, 32)), tensor("x", "f16", (8, 32))
    # With no VTCM asked for, the backend records all that the chip has.
    with Backend(type(soc)(soc.name, soc.model, 0, 0, has_estimate=True)) as backend:
        path = tmp_path / "relu.bin"
        made = backend.compile([graph(node("Relu", [x], output("u8", x.dims)))], path)
        info = backend.read_metadata(path)
        (has_float,) = backend.validate([node("Relu", [half], output("f16", x.dims))])
    found = info.arch, info.graphs[0].vtcm_mb, has_float, bool(made.estimates)
    assert found == (soc.arch, soc.vtcm_mb, soc.has_float, soc.has_estimate)
