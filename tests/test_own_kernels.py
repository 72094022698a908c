"""Users' own WGSL and SPIR-V."""

import struct
from pathlib import Path

import numpy as np
import pytest
from support import normal, weights

import cera_wgpu as cw

EXAMPLES = Path(__file__).parents[1] / "examples"
AXPY = (EXAMPLES / "own_kernel_spirv.spv").read_bytes()
MAIN = "@compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3<u32>)"
IN_AND_OUT = "var<storage, read> x: array<f32>;\nvar<storage, read_write> y: array<f32>;\n"
SCALE = IN_AND_OUT + MAIN + " { y[id.x] = x[id.x] * p.by; }"


def scale(kernel, x, by=2.0):
    return kernel(x, shape=x.shape, grid=int(np.prod(x.shape)), parameters={"by": by})


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q4_0", "q2_k", "iq2_s", "mxfp4"])
def test_readers_give_each_kind_of_format(dtype):
    copy = cw.Kernel(
        """{% from "lib/readers.wgsl" import readers %}
        {{ readers(8, key=dtypes[0]) }}
        var<storage, read_write> out: array<vec4<f32>>;
        @compute @workgroup_size(8)
        fn copy(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
            start_readers(thread);
            var values = key_run(id.y, id.x);
            out[id.y * p.out_columns / 4u + 8u * id.x + thread] = values[thread];
        }"""
    )
    k = 37 if dtype in ("f32", "f16", "bf16") else 256
    w, values = weights(dtype, 9, k)
    y = copy(w, shape=(9, 288), grid=(9, 9)).numpy()
    np.testing.assert_allclose(y[:, :k], values, rtol=1e-6, atol=1e-7 * np.abs(values).max())
    assert not y[:, k:].any()


def test_two_readers_keep_their_own_row_lengths():
    last = cw.Kernel(
        '{% from "lib/readers.wgsl" import readers %}{{ readers(1, a=dtypes[0], b=dtypes[1]) }}'
        "var<storage, read_write> y: array<f32>;"
        + MAIN
        + "{ start_readers(0u); y[0] = a_run(2u, 1u)[7].w; y[1] = b_run(1u, 2u)[7].w; }"
    )
    (a, a_values), (b, b_values) = weights("q4_0", 3, 64), weights("q8_0", 2, 96)
    np.testing.assert_allclose(last(a, b, shape=2, grid=1), [a_values[-1, -1], b_values[-1, -1]], rtol=1e-6)


def test_parameters_have_the_type_of_their_value_and_outputs_their_own_dtypes():
    spread = cw.Kernel(
        "var<storage, read_write> ints: array<i32>; var<storage, read_write> floats: array<f32>;"
        + MAIN
        + "{ ints[0] = p.negative; ints[1] = i32(p.count >> 1u);"
        + " ints[2] = {{ third }}; floats[0] = p.real; }",
        constants={"third": 7},
    )
    parameters = {"real": 0.5, "negative": np.int32(-3), "count": 2**32 - 1}
    ints, floats = spread(shape=[3, ()], dtype=["i32", "f32"], grid=1, parameters=parameters)
    assert ints.numpy().tolist() == [-3, 2**31 - 1, 7]
    assert floats.numpy().tolist() == 0.5


def test_an_unused_binding_and_comments_do_not_shift_the_others():
    second = cw.Kernel(
        """// var<storage, read> old: array<f32>;
        @group(0) @binding(0) var<storage> unused: array<vec4<f32>>;
        /* var<uniform> older: f32; */
        @binding(1) @group(0) var<storage, read_write> y: array<f32>;
        var<storage, read> x: array<vec4<f32>>;"""
        + MAIN
        + "{ y[0] = x[0].y + p.plus; }",
        checked=False,
    )
    y = second(np.zeros(4), np.arange(4.0), shape=1, grid=1, parameters={"plus": 10.0})
    assert y.numpy().tolist() == [11]


def test_views_arrive_in_their_logical_order():
    x = normal(3, 5)
    np.testing.assert_array_equal(scale(cw.Kernel(SCALE), cw.array(x).T), 2 * x.T)


def test_empty_tensors():
    assert scale(cw.Kernel(SCALE), np.zeros((0, 3))).numpy().shape == (0, 3)


def test_zeroed_outputs_can_be_counted_into():
    histogram = cw.Kernel(
        "var<storage, read> x: array<i32>; var<storage, read_write> bins: array<atomic<i32>>;"
        + MAIN
        + "{ atomicAdd(&bins[x[id.x]], 1); }"
    )
    assert histogram([0, 2, 2], shape=4, dtype="i32", grid=3, zeroed=True).numpy().tolist() == [1, 0, 2, 0]


def test_new_shapes_and_parameters_compile_nothing(device):
    scale(cw.Kernel(SCALE), normal(4))
    misses = device.pipelines.misses
    np.testing.assert_array_equal(scale(cw.Kernel(SCALE), normal(9), by=-4.0), -4 * normal(9))
    assert device.pipelines.misses == misses


def test_checks_are_kept_unless_the_user_opts_out(device):
    assert cw.explain(scale, cw.Kernel(SCALE, checked=False), normal(4))[0].route == device.route
    (dispatch,) = cw.explain(scale, cw.Kernel(SCALE), normal(4))
    assert (dispatch.route, dispatch.grid) == ("dawn" if device.route == "dawn" else "naga", (4, 1, 1))
    assert "x[id.x] * p.by" in dispatch.wgsl


def test_a_compiled_function_replays_the_kernel():
    double = cw.Kernel(SCALE)
    step = cw.compile(lambda x: scale(double, x + x))
    results = [step(cw.array(normal(5, seed=seed))) for seed in range(3)]
    for seed, y in enumerate(results):
        np.testing.assert_array_equal(y, 4 * normal(5, seed=seed))


@pytest.mark.parametrize("checked", [True, False])
def test_a_compile_error_shows_the_rendered_lines(device, checked):
    broken = cw.Kernel(
        IN_AND_OUT + MAIN + " {\nlet before = {{ 6 * 7 }};\ny[0] = {{ name }};\n}",
        constants={"name": "missing"},
        checked=checked,
    )
    with pytest.raises(cw.DeviceError, match=r"let before = 42;\n +\d+> y\[0\] = missing;"):
        broken(normal(1), shape=1, grid=1)


MISTAKES = {
    "template syntax": ("{% if %}", cw.FormatError, "line 1"),
    "unknown constant": ("{{ tile }}", cw.FormatError, "tile"),
    "unknown import": ('{% include "absent.wgsl" %}', cw.FormatError, "absent"),
    "no entry point": (IN_AND_OUT, cw.FormatError, "@compute"),
    "own uniform": ("var<uniform> u: f32;" + SCALE, cw.FormatError, "parameters="),
    "binding out of order": ("@group(0) @binding(1) " + SCALE, cw.FormatError, r"@binding\(0\)"),
    "unknown parameter": (SCALE.replace("p.by", "p.factor"), cw.DeviceError, "factor"),
    "writable input": (SCALE.replace("read>", "read_write>"), cw.ShapeError, "immutable"),
    "write to an input": (SCALE.replace("y[id.x] =", "x[id.x] ="), cw.DeviceError, "compile"),
    "no array": (SCALE.replace("x: array<f32>", "x: vec4<f32>"), cw.FormatError, "array<T>"),
    "readers not started": (
        '{% from "lib/readers.wgsl" import readers %}{{ readers(1, x=dtypes[0]) }}' + MAIN + "{}",
        cw.FormatError,
        "start_readers",
    ),
    "too many threads": (SCALE.replace("size(1)", "size(4096)"), cw.Error, "4096"),
    "workgroup memory": (
        "const N = 1 << 15; struct Pair { a: f32, b: f32 } var<workgroup> t: array<Pair, N>;"
        + SCALE.replace("p.by", "t[id.x].a"),
        cw.Error,
        "workgroup",
    ),
}


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(("source", "error", "words"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_in_a_shader(device, checked, source, error, words):
    with pytest.raises(error, match=words):
        scale(cw.Kernel(source, checked=checked), normal(4))
    device.synchronize()


def test_a_variable_larger_than_its_tensor_is_refused_before_the_launch(device):
    with pytest.raises(cw.DeviceError, match="no fixed length"):
        scale(cw.Kernel(SCALE.replace("x: array<f32>", "x: array<f32, 1000>")), normal(4))
    device.synchronize()


def test_workgroup_memory_can_be_filled_to_a_lowered_limit(open_device):
    x = cw.array([3.0], device=open_device(max_compute_workgroup_storage_size=4096))
    staged = "var<workgroup> t: array<f32, {{ n }}>;" + SCALE.replace("{ y", "{ t[id.x] = x[0]; y")
    staged = staged.replace("x[id.x] *", "t[0] *")
    assert scale(cw.Kernel(staged, constants={"n": 1024}), x).numpy().tolist() == [6]
    with pytest.raises(cw.LimitError, match="4096"):
        scale(cw.Kernel(staged, constants={"n": 1025}), x)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"shape": [4, 4]}, cw.ShapeError),
        ({"shape": -1}, cw.ShapeError),
        ({"shape": 4.5}, cw.ShapeError),
        ({"dtype": "q8_0"}, cw.FormatError),
        ({"dtype": ["f32", "f32"]}, cw.ShapeError),
        ({"grid": (1, 1, 1, 1)}, cw.ShapeError),
        ({"grid": -1}, cw.ShapeError),
        ({"grid": (1, 2**31)}, cw.LimitError),
        ({"parameters": {"by": "2"}}, cw.FormatError),
        ({"parameters": {"by": -1}}, cw.FormatError),
        ({"parameters": {"by": 1e60}}, cw.FormatError),
        ({"parameters": [2.0]}, cw.FormatError),
    ],
    ids=str,
)
def test_mistakes_in_a_call(change, error):
    with pytest.raises(error):
        cw.Kernel(SCALE)(normal(4), **{"shape": 4, "grid": 4, "parameters": {"by": 2.0}} | change)


def test_tensors_that_do_not_suit(open_device):
    double, small = cw.Kernel(SCALE), open_device(max_storage_buffer_binding_size=4096)
    with pytest.raises(cw.ShapeError, match="got 2 inputs"):
        double(normal(4), normal(4), shape=4, grid=4, parameters={"by": 2.0})
    with pytest.raises(cw.LimitError, match=r"^x .* 4096 bytes"):
        scale(double, cw.array(normal(2000), device=small))
    with pytest.raises(cw.LimitError, match=r"^y .* 4096 bytes"):
        double(cw.array(normal(4), device=small), shape=2000, grid=4, parameters={"by": 2.0})
    with pytest.raises(cw.FormatError, match=r"without \.T"):
        scale(double, weights("q8_0", 2, 32)[0].T)


def axpy(code, **parameters):
    return cw.Kernel(code)(normal(70), np.ones(70), shape=70, grid=2, parameters=parameters)


def test_spirv():
    np.testing.assert_array_equal(axpy(AXPY, count=70, a=2.0), 2 * normal(70) + 1)
    with pytest.raises(cw.FormatError, match="holds 2 parameters"):
        axpy(AXPY, count=70)


def changed(op, operand, value):
    """AXPY with another operand in its first instruction of a kind."""
    words, at = list(struct.unpack(f"<{len(AXPY) // 4}I", AXPY)), 5
    while words[at] & 0xFFFF != op:
        at += words[at] >> 16
    words[at + operand] = value
    return struct.pack(f"<{len(words)}I", *words)


MALFORMED = {
    "empty": (b"", cw.FormatError),
    "text": (SCALE.encode(), cw.FormatError),
    "cut inside a word": (AXPY[:-1], cw.FormatError),
    "cut short": (AXPY[:-4], cw.FormatError),
    "zeros": (AXPY + bytes(8), cw.FormatError),
    "no compute shader": (changed(15, 1, 0), cw.FormatError),
    "variable of no type": (changed(59, 1, 9999), cw.FormatError),
    "too many threads": (changed(16, 3, 1 << 20), cw.LimitError),
    "load from nowhere": (changed(61, 3, 9999), cw.DeviceError),
    "product of no value": (changed(133, 3, 1), cw.DeviceError),
}


@pytest.mark.parametrize(("code", "error"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_spirv(code, error):
    with pytest.raises(error):
        axpy(code, count=70, a=2.0)


def test_spirv_that_kills_its_trial_never_reaches_this_process(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(134)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(cw.DeviceError, match="status 134"):
        axpy(AXPY[:8] + b"else" + AXPY[12:], count=70, a=2.0)  # another generator, so nothing is cached


def doubling(source="f32", target="f32", declarations=""):
    return cw.Kernel(
        f"""
        {declarations}
        var<storage, read> x: array<{source}>;
        var<storage, read_write> y: array<{target}>;

        @compute @workgroup_size(1)
        fn main() {{ y[0] = {target}(x[0]) * 2; }}
        """,
    )


def test_an_input_that_is_declared_f32_is_converted():
    kernel = doubling("Real", declarations="alias Real = f32;")
    for x in [1], np.float16([1]), cw.array([1], "bf16"):
        assert kernel(x, shape=1, grid=1).tolist() == [2.0]


@pytest.mark.parametrize(
    ("types", "x", "dtype", "message"),
    [
        (("i32", "f32"), [1.0], "f32", "x with i32 elements, and got f32"),
        (("u32", "f32"), [1.0], "f32", "x with u32 elements, and got f32"),
        (("vec2h", "f32"), [1.0], "f32", "x with f16 elements"),
        (("Pair", "f32", "struct Pair { a: i32, f32: vec2i }"), [1.0], "f32", "x with i32 elements"),
        (("f32", "i32"), [1.0], "f32", "y with i32 elements, and its dtype is f32"),
        (("f32", "u32"), [1.0], "f32", "y with u32 elements"),
        (("f32", "f32"), [1.0], "f16", "y with f32 elements, and its dtype is f16"),
    ],
)
def test_bits_are_not_reinterpreted(types, x, dtype, message):
    with pytest.raises(cw.FormatError, match=message):
        doubling(*types)(x, shape=1, grid=1, dtype=dtype)


def test_a_quantized_input_needs_its_own_reader():
    w = cw.quantize(np.ones((1, 32)), "q8_0")
    with pytest.raises(cw.FormatError, match="readers macro"):
        doubling()(w, shape=1, grid=1)
    reading = doubling(
        declarations='{% from "lib/readers.wgsl" import readers %}{{ readers(1, w="q4_0") }}'
        "fn unused() { start_readers(0u); }"
    )
    with pytest.raises(cw.FormatError, match="reader of w is for q4_0, and got q8_0"):
        reading(w, [1.0], shape=1, grid=1)


def test_spirv_declares_its_types_too():
    launch = {"shape": 1, "grid": 1, "parameters": {"count": 1, "a": 2.0}}
    with pytest.raises(cw.FormatError, match="binding 2 with f32 elements, and its dtype is i32"):
        cw.Kernel(AXPY)([1.0], [1.0], dtype="i32", **launch)
