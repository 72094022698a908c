"""DLPack, swapped layers, and the values of `nn` against PyTorch's own."""

import copy

import numpy as np
import pytest
from support import normal

import cera_wgpu as cw

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def torch():
    import torch

    import cera_wgpu.torch  # noqa: F401

    torch.manual_seed(0)
    return torch


def dequantized(torch, original, swapped):
    """The original model, with the weights that the swapped one has."""
    with torch.no_grad():
        for name, layer in swapped.named_modules():
            if hasattr(layer, "tensor"):
                original.get_submodule(name).weight = torch.nn.Parameter(torch.from_dlpack(layer.tensor))
    return original


def test_dlpack(torch):
    a = normal(4, 32)
    for t in cw.array(a)[::-1].T, cw.array(a, "f16"), cw.array(3), cw.quantize(a, "q8_0"), cw.array([]):
        np.testing.assert_array_equal(torch.from_dlpack(t).numpy(), t.numpy(), strict=True)


def test_nn_has_pytorchs_values(torch):
    a = 3 * normal(2, 6, 9)
    a[0, 0, :2], a[0, 1, 0], a[0, 2, 0], a[0, 3], a[0, 4, 0] = -np.inf, np.nan, np.inf, -np.inf, -1e30
    f, x = torch.nn.functional, torch.from_numpy(a)
    pairs = [(getattr(cw.nn, name)(a), getattr(f, name)(x)) for name in ("relu", "sigmoid", "silu")]
    pairs += [(cw.nn.gelu(a[1], form), f.gelu(x[1], approximate=form)) for form in ("none", "tanh")]
    for axis in 1, -1:
        pairs += [
            (cw.nn.softmax(a, axis), x.softmax(axis)),
            (cw.nn.log_softmax(a, axis), x.log_softmax(axis)),
        ]
    pairs += [(cw.nn.layer_norm(a[:, :4]), f.layer_norm(x[:, :4], (9,))), (cw.nn.topk(a, 4)[0], x.topk(4)[0])]
    pairs += [
        (getattr(cw.nn, name)(a, 3, 2, 1), getattr(f, name)(x, 3, 2, 1))
        for name in ("max_pool2d", "avg_pool2d")
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, 1e-5, 2e-6)


def test_formats_dtypes_and_refusals(torch):
    shared = torch.nn.Linear(96, 96)
    model = torch.nn.Sequential(
        torch.nn.Linear(256, 96), shared, shared, torch.nn.Linear(96, 5), torch.nn.Linear(5, 2)
    )
    original = copy.deepcopy(model)
    assert cw.torch.quantize_linears(model, "q4_k") is model
    assert [layer.tensor.dtype for layer in model] == ["q4_k", "q5_0", "q5_0", "q5_0", "f32"]
    assert model[1] is model[2]
    x = torch.randn(2, 3, 256)
    torch.testing.assert_close(model(x), dequantized(torch, original, model)(x))
    torch.testing.assert_close(model[0].weight + 0, original[0].weight)
    assert model(x[0, 0].bfloat16()).dtype == torch.bfloat16
    with pytest.raises(cw.FormatError, match="no_grad"):
        model(x.requires_grad_())
    original[4].weight.data[0, 0] = np.nan
    with pytest.raises(cw.FormatError, match=r"layer '4'.*NaN"):
        cw.torch.quantize_linears(original, "q8_0")
    assert type(original[0]) is torch.nn.Linear
    assert cw.torch.quantize_linears(torch.nn.Linear(32, 1, False), "q8_0")(torch.zeros(32)).tolist() == [0]


def test_modules_that_look_at_their_layers_weights(torch):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    original = torch.nn.TransformerEncoder(layer, 1).eval()
    model = cw.torch.quantize_linears(copy.deepcopy(original), "q8_0")
    x, mask = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    with torch.no_grad():
        expected = dequantized(torch, original, model)(x)
        torch.testing.assert_close(model(x, src_key_padding_mask=mask), expected)


def test_a_transformers_model(torch):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    original = LlamaForCausalLM(LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes)).eval()
    model = cw.torch.quantize_linears(copy.deepcopy(original), "q4_0")
    assert not any(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    ids, reference = torch.tensor([[5, 9, 30]]), dequantized(torch, original, model)
    with torch.inference_mode():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    assert (
        model.generate(ids, max_new_tokens=5).tolist() == reference.generate(ids, max_new_tokens=5).tolist()
    )


def test_a_replaced_layer_follows_its_bias_and_keeps_its_hooks(torch):
    layer, x = torch.nn.Linear(32, 3), torch.ones(32)
    layer.register_forward_pre_hook(lambda _, inputs: 0 * inputs[0])
    doubling = layer.register_forward_hook(lambda _, inputs, y: 2 * y)
    replaced = cw.torch.quantize_linears(layer, "q8_0")
    replaced.load_state_dict({"bias": torch.arange(3.0)})
    assert replaced(x).tolist() == [0, 2, 4]
    doubling.remove()
    assert replaced(x).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_way_to_write_a_weight_takes_effect(torch, dtype):
    new = torch.full((3, 32), 127.0, dtype=getattr(torch, dtype))
    writes = [
        lambda layer: layer.weight.copy_(new),
        lambda layer: layer.weight.data.copy_(new),
        lambda layer: [row.fill_(127) for row in layer.weight],
        lambda layer: layer.weight.__setitem__(slice(None), 127),
        lambda layer: setattr(layer.weight, "data", new),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(new)),
        lambda layer: torch.nn.init.constant_(layer.weight, 127),
        lambda layer: torch.add(new, 0, out=layer.weight),
        lambda layer: layer.load_state_dict({"weight": new}),
    ]
    for write in writes:
        layer = cw.torch.quantize_linears(torch.nn.Linear(32, 3, False, dtype=new.dtype), "q8_0")
        write(layer)
        assert copy.deepcopy(layer)(torch.ones(32)).tolist() == layer(torch.ones(32)).tolist() == [4064] * 3
        assert layer._host_copy is None
    row = layer.weight[1]
    layer(torch.ones(32))
    row.zero_()
    assert layer(torch.ones(32)).tolist() == [4064, 0, 4064]
    with pytest.raises(cw.ShapeError, match="shape"):
        layer.weight = new[:1]
    with pytest.raises(cw.FormatError, match="NaN"):
        layer.weight = new * np.nan


def test_a_state_dict_carries_the_weights(torch, tmp_path):
    def floats():
        return torch.nn.Sequential(torch.nn.Linear(256, 8))

    source, target = (cw.torch.quantize_linears(floats(), "q4_k") for _ in range(2))
    torch.save(source.state_dict(), tmp_path / "state.pt")
    state, plain, x = torch.load(tmp_path / "state.pt"), floats(), torch.randn(256)
    target.load_state_dict(state)
    assert target[0].tensor.to_blocks() == source[0].tensor.to_blocks()
    plain.load_state_dict(state)
    torch.testing.assert_close(plain(x), target(x))
    state["0.weight"].zero_()
    target.load_state_dict(state)
    torch.testing.assert_close(target(x), source[0].bias)


def test_a_write_through_a_state_dict_takes_effect(torch):
    layer, x = cw.torch.quantize_linears(torch.nn.Linear(32, 4, bias=False), "q8_0"), torch.ones(32)
    with torch.inference_mode():
        kept, before = layer.state_dict(), layer(x)
        layer.state_dict()["weight"].fill_(127)
        assert layer(x).tolist() == [127 * 32] * 4
        layer.load_state_dict(kept)
        assert torch.equal(layer(x), before)
        del kept
        layer(x)
    assert not layer._exports


def test_a_weight_that_was_replaced_can_be_put_back(torch):
    layer, x = cw.torch.quantize_linears(torch.nn.Linear(256, 4, bias=False), "q4_k"), torch.ones(256)
    before = layer(x)
    assert not torch.func.functional_call(layer, {"weight": torch.zeros(4, 256)}, x).any()
    assert torch.equal(layer(x), before)


def test_a_pruned_layer_is_replaced_as_it_computes(torch):
    from torch.nn.utils import prune

    layer = prune.random_unstructured(torch.nn.Linear(32, 3, bias=False), "weight", 1.0)
    assert cw.torch.quantize_linears(layer, "q8_0")(torch.ones(32)).tolist() == [0, 0, 0]


def test_a_layer_without_values_is_refused(torch):
    for layer in torch.nn.LazyLinear(3), torch.nn.Linear(3, 3, device="meta"):
        with pytest.raises(cw.FormatError, match="layer '0': its weight has no values"):
            cw.torch.quantize_linears(torch.nn.Sequential(layer), "q8_0")
