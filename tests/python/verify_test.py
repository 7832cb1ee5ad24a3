"""Checking kernels against the framework, passing over them, and the report's page."""

import html.parser

import numpy as np
import pytest
import torch

import gangway
from gangway.torch import dispatch


def negate_and_spoil(x):
    result = -x.numpy()
    x.numpy()[0] = 7
    return result


@pytest.mark.parametrize(
    ("op", "kernel", "kind"),
    [
        ("neg", lambda x: -x.numpy(), None),
        ("neg", lambda x: -x.numpy() * 1.001, "values"),
        ("neg", lambda x: x.numpy() * np.nan, "values"),
        ("neg", lambda x: -x.numpy().astype(np.float64), "dtype"),
        ("neg", lambda x: -x.numpy()[None], "shape"),
        ("neg", lambda x: 1 / 0, "error"),
        ("neg", negate_and_spoil, "writes"),
        ("neg_", lambda x: x, "writes"),
        ("neg_", lambda x: (x.numpy().fill(0), NotImplemented)[1], "writes"),
        ("abs", lambda x: x, "aliasing"),
        ("t", lambda x: x.numpy().T.copy(), "aliasing"),
        ("t", lambda x: x.numpy().T, None),
    ],
)
@pytest.mark.parametrize("dispatched", [False, True])
def test_each_kind_of_fault_is_named_and_goes_no_further(op, kernel, kind, dispatched):
    runtime = gangway.Runtime(verify=True)
    runtime.add_kernel(f"aten::{op}", kernel)
    x, plain = torch.arange(1.0, 7).reshape(2, 3).clone(), torch.arange(1.0, 7).reshape(2, 3)
    if dispatched:
        with dispatch(runtime):
            got = getattr(x, op)()
    else:
        got = torch.from_dlpack(runtime.execute(f"aten::{op}", x))
    assert got.tolist() == getattr(plain, op)().tolist()
    assert x.tolist() == plain.tolist()
    found = [(each["op"], each["kind"]) for each in runtime.report().to_dict()["mismatches"]]
    assert found[:1] == ([(f"aten::{op}", kind)] if kind else [])


def test_a_random_kernel_is_given_the_same_state_and_draws_once():
    runtime = gangway.Runtime(verify=True)
    runtime.add_kernel(
        "aten::bernoulli", lambda p, generator: torch.bernoulli(torch.from_dlpack(p))
    )
    p = torch.full((64,), 0.5)
    torch.manual_seed(3)
    expected = [torch.bernoulli(p).tolist() for _ in range(2)]
    torch.manual_seed(3)
    with dispatch(runtime):
        assert [torch.bernoulli(p).tolist() for _ in range(2)] == expected
    report = runtime.report().to_dict()
    assert report["mismatches"] == []
    assert sum(op["verified_calls"] for op in report["ops"]) == 2


def test_the_built_in_kernels_pass_under_a_model():
    runtime = gangway.Runtime(verify=True)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    with dispatch(runtime):
        layer(torch.randn(3, 2, 8)).sum().backward()
    report = runtime.report().to_dict()
    assert report["mismatches"] == []
    assert sum(op["verified_calls"] for op in report["ops"]) == report["native_ops"] > 0


@pytest.mark.parametrize(("factor", "mismatches"), [(1, 0), (0, 2)])
def test_a_result_that_is_small_throughout_is_still_checked(factor, mismatches):
    runtime = gangway.Runtime(verify=True)
    runtime.add_kernel("aten::mm", lambda a, b: a.numpy() @ b.numpy() * factor)
    runtime.add_kernel(
        "aten::_softmax", lambda x, *_: (torch.from_dlpack(x).double().softmax(-1) * factor).half()
    )
    torch.manual_seed(0)
    runtime.execute("aten::mm", torch.randn(8, 8) * 1e-6, torch.randn(8, 8) * 0.1)
    runtime.execute("aten::_softmax", (torch.randn(1, 50257) * 0.3).half(), -1, False)
    assert len(runtime.report().to_dict()["mismatches"]) == mismatches


def test_the_frameworks_run_may_copy_where_the_program_may_not():
    runtime = gangway.Runtime(verify=True, allow_copies=False)
    runtime.add_kernel("aten::neg", lambda x: -x.numpy())
    assert runtime.execute("aten::neg", np.arange(2.0)[::-1]).tolist() == [-1, 0]
    assert runtime.report().to_dict()["mismatches"] == []


def test_a_name_that_no_framework_could_have_is_not_forced_in_silence():
    with pytest.raises(ValueError, match="aten::"):
        gangway.Runtime(force_fallback=["sub"]).execute("aten::neg", torch.ones(1))


def test_a_tolerance_is_set_by_dtype():
    runtime = gangway.Runtime(verify=True, tolerances={torch.float32: (0.01, 0)})
    runtime.add_kernel("aten::neg", lambda x: -x.numpy() * 1.001)
    for dtype in (torch.float32, torch.float64):
        runtime.execute("aten::neg", torch.ones(1, dtype=dtype))
    [found] = runtime.report().to_dict()["mismatches"]
    assert (found["signature"], found["element"]) == ("self=float64[1]", [0])
    assert found["error"] == pytest.approx(0.001)


@pytest.mark.parametrize("by_variable", [False, True])
def test_named_ops_go_back_to_the_framework(monkeypatch, by_variable):
    monkeypatch.setenv("GANGWAY_FORCE_FALLBACK", "aten::exp, aten::neg" * by_variable)
    runtime = gangway.Runtime(force_fallback=[] if by_variable else ["aten::neg.default"])
    runtime.add_kernel("aten::neg", lambda x: x.numpy() * 0)
    runtime.add_kernel("aten::abs", lambda x: x.numpy() * 0)
    with dispatch(runtime):
        assert (torch.ones(1).neg().item(), torch.ones(1).abs().item()) == (-1, 0)


def test_the_page_needs_no_other_file_and_keeps_text_as_text():
    reason = '<script src="x.js">&amp;</script>'
    runtime = gangway.Runtime()
    runtime.add_kernel("aten::neg", lambda x: gangway.Decline(reason))
    runtime.execute("aten::neg", torch.ones(2))
    tags, attributes, text = set(), set(), []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(
                name for name, value in attrs if not (value or "").startswith(("#", "data:"))
            )

        def handle_data(self, data):
            text.append(data)

    Reader().feed(runtime.report().to_html(title="<b>"))
    assert not {"script", "b"} & tags
    assert not {"src", "href"} & attributes
    assert reason in "".join(text)
    assert "self=float32[2]" in "".join(text)
