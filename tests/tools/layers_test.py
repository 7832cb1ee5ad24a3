"""The linter's check of the direction of includes."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "tools"))
import layers


@pytest.mark.parametrize(
    ("source", "header", "why"),
    [
        ("bridge/src/api/a.cc", "bridge/src/legacy/b.h", None),
        ("bridge/src/legacy/a.cc", "bridge/src/api/b.h", "above"),
        ("host_runtime/src/base/a.cc", "host_runtime/internal/memory/b.h", "above"),
        ("host_runtime/src/memory/a.cc", "host_runtime/internal/memory/b.h", None),
        ("registry/src/a.cc", "bridge/include/gangway/b.h", "above"),
        ("bridge/src/api/a.cc", "registry/src/b.h", "another layer's src/"),
        ("bridge/include/gangway/a.h", "registry/internal/b.h", "public"),
        ("bridge/plugins/torch/a.cc", "bridge/plugins/sdk/include/gangway/sdk/b.h", None),
        ("bridge/plugins/torch/a.cc", "bridge/include/gangway/runtime.h", "a plugin sees only"),
        ("bridge/plugins/torch/a.cc", "bridge/plugins/reference/b.h", "a plugin sees only"),
        ("bridge/frontends/torch/a.cc", "bridge/plugins/torch/b.h", None),
        ("bridge/frontends/torch/a.cc", "bridge/include/gangway/runtime.h", "a front end sees"),
        ("python/src/torch/a.cc", "python/src/binding.h", "a front end sees"),
        ("bridge/src/a.cc", "bridge/src/api/b.h", "no place"),
    ],
)
def test_an_include_is_judged_by_its_two_folders(source, header, why):
    fault = layers.fault(source, header)
    assert fault is None if why is None else why in fault


def test_each_way_to_name_a_header_is_followed(tmp_path):
    files = {
        "registry/src/a.cc": '#include "gangway/b.h"\n#include "../../bridge/internal/c.h"\n'
        '#include "bridge/src/api/d.h"\n#include "absl/status/status.h"\n',
        "bridge/include/gangway/b.h": "",
        "bridge/internal/c.h": "",
        "bridge/src/api/d.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert len(list(layers.faults(tmp_path, [tmp_path / name for name in files]))) == 3
