"""to_onnx passes the checker, matches in ONNX Runtime, and reads back as the same chain."""

import numpy as np
import onnx
import oracle
import pytest
from onnx_graphs import expected

import autodispatch as ad


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", [*oracle.NAMES, ad.LeakyReLU(0.3), ad.ELU(0.7)], ids=str)
@pytest.mark.parametrize("ends", ["plain", "scaled", "softmax"])
def test_export_and_round_trip(activation, ends, dtype, tmp_path):
    layers = [
        ad.Dense(4, 6, activation),
        ad.Dense(6, 5, activation, bias=False),
        ad.Dense(5, 3, "softmax" if ends == "softmax" else "identity"),
    ]
    if ends != "plain":
        layers = [ad.Scale([0.5, 1, -2, 3], 0.1), *layers, ad.Scale(2, [1, 0, -1])]
    chain = oracle.randomised(ad.Chain(*layers, dtype=dtype, seed=0))
    chain.to_onnx(path := tmp_path / "net.onnx")
    onnx.checker.check_model(model := onnx.load(path), full_check=True)

    x = (8 * np.random.default_rng(0).normal(size=(9, 4))).astype(dtype)
    wanted = oracle.Net(chain).run(x)[0]
    oracle.assert_close(expected(model, {"input": x})[0], wanted, dtype)

    again = ad.from_onnx(path)
    assert again._net.structure == chain._net.structure
    np.testing.assert_array_equal(again.params, chain.params)
    oracle.assert_close(oracle.Net(again).run(x)[0], wanted, dtype)


def test_float64_gelu_is_exact_in_onnx_runtime(tmp_path):
    layer = ad.Dense(1, 1, "gelu", bias=False).with_weights([[1.0]])
    ad.Chain(layer, dtype="float64").to_onnx(path := tmp_path / "net.onnx")
    x = np.r_[np.linspace(-10, 10, 2001), -1e300, 1e300, np.nan][:, None]
    with np.errstate(over="ignore"):
        wanted = oracle.activation("gelu")[0](x)
    model = onnx.load(path)
    np.testing.assert_allclose(expected(model, {"input": x})[0], wanted, rtol=1e-14, atol=1e-14)

    model.functions[0].node[-1].input.reverse()  # No longer erf, whatever it is called.
    onnx.save(model, path)
    with pytest.raises(ValueError, match="node"):
        ad.from_onnx(path)
