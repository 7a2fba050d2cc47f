import jax
import pytest
import torch  # not importorskip: without the reference these tests fail

# Both frameworks may use TF32 on a GPU, which has ten bits of precision.
torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(autouse=True)
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield
