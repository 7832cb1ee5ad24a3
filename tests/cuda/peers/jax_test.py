"""Exchange with JAX, whose CUDA client runs only on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
from device import COUNT, in_gangway, let_releases_run, queue, stalled, stream_of, value_of


@jax.jit
def slowly(x):
    """Reads `x` only after long work on JAX's own stream, and gives it back unchanged."""
    work = jnp.eye(4096) * x[0]
    for _ in range(20):
        work = jnp.minimum(work @ work, 1.0)
    return x * work[0, 0]


def test_gangway_reads_what_jax_is_still_computing(runtime):
    slowly(jnp.ones(COUNT)).block_until_ready()
    theirs = slowly(jnp.full(COUNT, 3.0))
    assert value_of(queue(runtime, "aten::neg", runtime.from_dlpack(theirs))) == -3
    assert runtime.report().to_dict()["bytes_copied"] == 4 * COUNT  # value_of's download


def test_jax_reads_what_gangway_is_still_computing(runtime):
    x = in_gangway(runtime, 1)
    runtime.reset_report()
    with stalled(stream_of(runtime)):
        theirs = jnp.from_dlpack(queue(runtime, "aten::add.Tensor", x, x)) + 1
    assert theirs.device.platform == "gpu"
    assert set(np.asarray(theirs).tolist()) == {3}
    assert runtime.report().to_dict()["bytes_copied"] == 0


def test_memory_outlives_jaxs_work_on_a_stream_that_it_did_not_name(runtime):
    slowly(jnp.ones(COUNT)).block_until_ready()
    nine, spare = in_gangway(runtime, 9), in_gangway(runtime, 0)
    read = slowly(jnp.from_dlpack(in_gangway(runtime, 2)))
    let_releases_run()
    spare.__dlpack__(max_version=(1, 0))  # An export starts the return of earlier ones.
    nines = [queue(runtime, "aten::relu", nine) for _ in range(8)]
    assert set(np.asarray(read).tolist()) == {2}
    assert value_of(nines[-1]) == 9
