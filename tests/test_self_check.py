"""A fast path that is wrong, or that cannot be compiled, is left out."""

import jax
import pytest

from gpt1_jax.inference import probes, self_check
from gpt1_jax.model.fast import norm
from gpt1_jax.model.fast.backend import Backend

FASTEST = Backend("bfloat16", "cudnn", loops_in_graph=True)


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT1_CACHE", str(tmp_path))
    self_check._verdict.cache_clear()


def checked(backend, on_any_host=lambda *flags: flags):
    return self_check.without_faults(backend, 32, jax.devices("cpu")[0], on_any_host)


def with_kernel(monkeypatch, change):
    attend = jax.nn.dot_product_attention

    def in_place_of_cudnn(q, k, v, **_):
        return attend(*change(q, k, v), is_causal=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_place_of_cudnn)


@pytest.mark.parametrize(
    "change, fault",
    [
        (lambda q, k, v: (q, k, v), ""),
        (lambda q, k, v: (q, k, v * 1.1), "it is off by"),
        (lambda q, k, v: (q, jax.lax.stop_gradient(k), v), "it is off by 100%"),
        (lambda q, k, v: (q.at[0, 5].set(float("nan")), k, v), "it is off by nan"),
    ],
)
def test_a_kernel_made_wrong(monkeypatch, change, fault):
    with_kernel(monkeypatch, change)
    found = probes.fault_of("cudnn", "bfloat16", 32)
    assert found.startswith(fault) and bool(found) == bool(fault)


def test_a_layer_norm_made_wrong(monkeypatch):
    assert probes.fault_of("gradients", "float16", 32) == ""
    right = norm.narrow_layer_norm
    monkeypatch.setattr(norm, "narrow_layer_norm", lambda x, w, b, eps: right(x, w, b, 0.1))
    assert probes.fault_of("gradients", "bfloat16", 32).startswith("it is off by")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU has cuDNN")
def test_a_kernel_that_does_not_compile_is_left_out_and_remembered(monkeypatch, caplog):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    assert checked(FASTEST) == Backend("bfloat16", loops_in_graph=True)
    [warning] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert warning.startswith("cuDNN's attention failed its check") and "\n" not in warning
    self_check._verdict.cache_clear()
    monkeypatch.setattr(self_check, "_try_apart", lambda *_: pytest.fail("tried again"))
    assert checked(FASTEST).kernel is None


def test_hosts_fall_back_together_and_a_passing_fault_is_forgotten(monkeypatch):
    faults = {"hopper": "RESOURCE_EXHAUSTED"}
    monkeypatch.setattr(self_check, "_try_apart", lambda path, *_: faults.pop(path, ""))
    hopper = Backend("bfloat16", "hopper", loops_in_graph=True)
    assert checked(hopper) == FASTEST
    self_check._verdict.cache_clear()
    assert checked(hopper) == hopper
    assert checked(hopper, lambda *flags: [1] * len(flags)) == Backend(
        "bfloat16", plain_gradients=True
    )
