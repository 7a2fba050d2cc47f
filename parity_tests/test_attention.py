"""The fused attention kernels against plain float32 attention, with the same dropout mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from gpt1_jax.model.fast.backend import Backend
from gpt1_jax.model.gpt import Operations, Visibility
from parity_tests.shared import assert_close

CAPABILITY = float(getattr(jax.devices()[0], "compute_capability", 0))
CASES = [  # length, head size, dropout, packed
    (512, 64, 0.0, False),
    (512, 64, 0.1, False),
    (300, 64, 0.0, True),
    (300, 64, 0.3, True),
    (24, 32, 0.1, True),
    (192, 32, 0.0, False),
    (1024, 128, 0.1, True),
]


def outputs_and_gradients(backend, length, head_size, rate, packed, rows=4, heads=3):
    """A jitted function of (qkv, the outputs' gradient), and random arguments for it."""
    rng, visible = np.random.default_rng(0), Visibility()
    if packed:  # examples and branches that start anywhere, and padding at the end
        example = 1 + np.cumsum(rng.random((rows, length)) < 4 / length, axis=1)
        example[:, -5:] = 0
        visible = Visibility(None, example, np.cumsum(rng.random(example.shape) < 0.1, axis=1) % 3)

    def run(qkv, d_out):
        out, pull = jax.vjp(lambda qkv: backend.attend(qkv, visible, rate, 7), qkv)
        return dict(zip(("out", "q", "k", "v"), (out, *jnp.unstack(pull(d_out)[0], axis=2))))

    shapes = (rows, length, 3, heads, head_size), (rows, length, heads, head_size)
    rounded = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    return jax.jit(run), [array.astype(backend.dtype) for array in rounded]


def compare(backend, tolerance, *case, **sizes):
    results = []
    for each in backend, Operations():
        run, arguments = outputs_and_gradients(each, *case, **sizes)
        results.append({name: np.float32(x) for name, x in run(*arguments).items()})
    assert_close(*results, tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kernel", ["hopper", "cudnn"])
def test_on_the_card(kernel, case):
    if not (CAPABILITY == 9 if kernel == "hopper" else CAPABILITY >= 8):
        pytest.skip(f"needs an NVIDIA card that has the {kernel} kernel")
    compare(Backend("bfloat16", kernel, query_block=128), 2e-2, *case)


@pytest.mark.parametrize("case", CASES[2:5], ids=str)
def test_blocks_of_queries(case):
    compare(Backend(query_block=20), 2e-5, *case)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs the interpreter of jax 0.12")
@pytest.mark.parametrize("case", [(200, 32, 0.3, True), (128, 64, 0.0, False)], ids=str)
def test_hopper_kernel_in_the_interpreter(case):
    from jax.experimental.pallas.mosaic_gpu import force_gpu_interpret_mode

    with jax.default_device(jax.devices("cpu")[0]), force_gpu_interpret_mode():
        compare(Backend("bfloat16", "hopper"), 2e-2, *case, rows=1, heads=2)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the kernel is for newer versions")
def test_hopper_kernel_lowers_for_several_devices():
    backend = Backend("bfloat16", "hopper", mesh=Mesh(np.array(jax.devices("cpu")), "devices"))
    run, arguments = outputs_and_gradients(backend, 100, 64, 0.1, True)
    program = run.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    kernels = [line for line in program.splitlines() if "custom_call @mosaic_gpu" in line]
    assert len(kernels) == 2 and all("(tensor<1x128x576xbf16>" in line for line in kernels)
