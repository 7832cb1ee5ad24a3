"""Runs a model on the GPU under dispatch(), and holds it to plain PyTorch."""

import copy

import torch
from device import SIMULATED, host_waits

from gangway.torch import dispatch


def check_model(runtime, model, inputs, forward=lambda model, inputs: model(inputs)):
    torch.backends.cudnn.allow_tf32 = False
    expected = forward(model.eval(), inputs)
    model, inputs = copy.deepcopy(model).cuda(), inputs.cuda()

    def run():
        before = SIMULATED and host_waits()
        return forward(model, inputs), SIMULATED and host_waits() - before

    _, own_waits = run()
    with dispatch(runtime):
        actual, waits = run()
    report = runtime.report().to_dict()
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)
    assert report["native_ops"] > 0
    assert report["fallback_ops"] > 0
    assert (report["bytes_copied"], report["host_syncs"], waits) == (0, 0, own_waits)
    print(
        f"largest difference {(actual.cpu() - expected).abs().max():g}; {report['native_ops']} "
        f"native and {report['fallback_ops']} fallback ops; {own_waits} host waits of its own"
    )
