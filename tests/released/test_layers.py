"""The tensors, layers and state dicts that any release stored still open, whole, and give the same numbers."""

import json

import pytest
import torch

from tests.released.observe import HERE, RELEASES, attributes, layout, op_call, read, tensor_digests


def assert_computes(layer, stored):
    """The last bits depend on the processor."""
    torch.testing.assert_close(layer(*stored["call"]), stored["out"], rtol=1e-5, atol=1e-5)


def assert_whole(layer, stored):
    assert list(layout(layer.state_dict()).items()) == list(layout(stored["state"]).items())
    assert tensor_digests(layer.state_dict()) == tensor_digests(stored["state"])
    assert_computes(layer, stored)


def assert_state_dict_fills(layer, stored):
    layer.load_state_dict(
        {key: 0 * value if key.endswith("codes") else value for key, value in stored["state"].items()}
    )
    assert not stored["state"] or not torch.allclose(layer(*stored["call"]), stored["out"], atol=1e-2)
    layer.load_state_dict(stored["state"])
    assert_whole(layer, stored)


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_tensor_has_its_values(release):
    for stored in read(release, "tensors.pt").values():
        assert torch.equal(stored["tensor"].dequantize(), stored["values"])


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_layers_and_their_state_dicts_open(release):
    for name, stored in read(release, "layers.pt").items():
        assert attributes(stored["layer"], stored["attributes"]) == stored["attributes"], name
        assert_whole(stored["layer"], stored)
        assert_state_dict_fills(stored["layer"], stored)


def test_a_pickle_and_a_state_dict_of_format_1_open():
    stored = torch.load(HERE / "format_1.pt", weights_only=False)
    assert_whole(stored["layer"], stored)
    assert_state_dict_fills(stored["layer"], stored)


@pytest.mark.parametrize("release", RELEASES)
def test_the_ops_take_the_text_that_is_in_an_exported_graph(release):
    for stored in filter(lambda stored: "text" in stored, read(release, "layers.pt").values()):
        op, arguments, at = op_call(stored["layer"], stored["call"])
        assert json.loads(stored["text"]).keys() <= json.loads(arguments[at]).keys()
        arguments[at] = stored["text"]
        torch.testing.assert_close(op(*arguments), stored["out"], rtol=1e-5, atol=1e-5)
