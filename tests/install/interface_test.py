"""Checks the public headers, and what the library in GANGWAY_TEST_BUILD exports and links."""

import os
import re
import shlex
from pathlib import Path

import pytest
from support import BUILDING, CC, CXX, ROOT, run

BUILD = Path(os.environ["GANGWAY_TEST_BUILD"])
LIBRARY = BUILD / "libgangway.so.0"
FROZEN = ROOT / "tests/install/abi_v1/gangway"

LAYERS = ("host_runtime", "registry", "gpu_runtime", "bridge", "gpu_runtime/simulator")
LAYERS += ("bridge/testing", "bridge/plugins/sdk")
# By the name that includes each.
HEADERS = {
    str(header.relative_to(ROOT / layer / "include")): header.read_text()
    for layer in LAYERS
    for header in sorted((ROOT / layer / "include").rglob("*.h"))
}
C_HEADERS = [name for name in HEADERS if "namespace" not in HEADERS[name]]

FLAGS = [
    *(f"-I{ROOT / layer / 'include'}" for layer in LAYERS),
    *shlex.split(BUILDING.get("CPPFLAGS", "")),
    *shlex.split(run("pkg-config", "--cflags", "absl_statusor").replace("-I", "-isystem")),
    *("-Wall", "-Wextra", "-Werror"),
]
CXX20 = [*CXX, "-std=c++20", *FLAGS]
SLOW_HEADER = "gangway/buffer.h"

# -fkeep-inline-functions compiles all of the headers but their templates, so these are used here.
TEMPLATES = """
namespace gangway {
template class Async<AnyTensor>;
template class Promise<AnyTensor>;
template class Ref<Buffer>;
template class OneShotAllocator<int>;
template <typename T>
void Use(Runtime& runtime, const T& tensor, const Async<T>& pending) {
  (void)TensorHandle(tensor).Await<T>();
  (void)TensorHandle(absl::StatusOr<T>(tensor));
  (void)TensorHandle(pending);
  (void)runtime.registry().AddType<T>({});
  (void)runtime.registry().Add("", Cost::kCopy,
                               [=](const T&, const ConversionContext&) { return pending; });
}
struct Own {
  static constexpr std::string_view kTypeName = "own";
  DType dtype() const;
  Dims shape() const;
  Device device() const;
  std::vector<DenseTensor> buffers() const;
};
template void Use(Runtime&, const Own&, const Async<Own>&);
void View(const DenseTensor& x) {
  for (const auto& view : {Reshape(x, {}), Slice(x, 0, 0, 0), Permute(x, {}), Broadcast(x, {}),
                           Unfold(x, 0, 0, 0)}) (void)view;
}
void Box(const LegacyTensor& a, const DenseHostTensor& b, const DenseGpuTensor& c,
         const StringHostTensor& d) {
  for (AnyTensor tensor : {AnyTensor(a), AnyTensor(b), AnyTensor(c), AnyTensor(d)})
    (void)tensor.As<LegacyTensor>();
}
}
"""
IN_GANGWAY = re.compile(r"_Z(T[ISV])?NK?7gangway")
IN_INTERNAL = re.compile(r"_Z(T[ISV])?NK?7gangway8internal")


def symbols(file: Path, *options: str) -> set[str]:
    return {line.split("@")[0] for line in run("nm", "-j", *options, file).split()}


def readable(names: set[str]) -> list[str]:
    return run("c++filt", *sorted(names)).splitlines() if names else []


def without_comments(text: str) -> str:
    return re.sub(r"//.*", "", text)


def includes(header: str, wanted: str) -> bool:
    named = re.findall(r'#include "(.*)"', HEADERS.get(header, ""))
    return wanted in named or any(includes(name, wanted) for name in named)


@pytest.fixture(scope="module")
def precompiled(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Most of a header's time goes on this one. Giving it to those that have it hides nothing."""
    header = tmp_path_factory.mktemp("precompiled") / "slow.h"
    header.write_text(f'#include "{SLOW_HEADER}"\n')
    run(CXX[-1], "-std=c++20", *FLAGS, "-xc++-header", header, "-o", f"{header}.gch")
    return header


@pytest.mark.parametrize("header", HEADERS)
def test_a_header_compiles_alone(header: str, precompiled: Path) -> None:
    head_start = ["-include", str(precompiled)] if includes(header, SLOW_HEADER) else []
    run(*CXX20, "-fsyntax-only", *head_start, "-include", header, "-xc++", os.devnull)
    if header in C_HEADERS:
        c99 = ("-std=c99", "-pedantic", "-fsyntax-only")
        run(*CC, *c99, *FLAGS, "-include", header, "-xc", os.devnull)


def test_the_c_headers_are_known() -> None:
    names = {Path(header).stem for header in C_HEADERS}
    assert names == {"c_api", "c_types", "intercept_abi", "kernel_abi", "plugin_abi", "simulator"}


def test_a_cpp_header_leaves_no_macro_or_internal_file_in_a_users_code() -> None:
    for header in HEADERS.keys() - C_HEADERS:
        assert "internal/" not in header
        assert len(re.findall(r"^#define", HEADERS[header], re.MULTILINE)) == 1, header  # its guard


def test_the_library_exports_the_c_api_and_the_namespace_gangway_alone() -> None:
    exported = symbols(LIBRARY, "-D", "--defined-only")
    c_api = HEADERS["gangway/c_api.h"] + HEADERS["gangway/kernel_abi.h"]
    declared = set(re.findall(r"GW_EXPORT [^(]*\b(gw_\w+)\(", c_api)) - {"gw_get_kernels"}
    assert {name for name in exported if not IN_GANGWAY.match(name)} == declared

    words = set(re.findall(r"\w+", without_comments("".join(HEADERS.values()))))
    words |= {"Consumer", "ConversionProbe", "FrontEnd"}  # for Python and the testing library
    for name in readable({name for name in exported if IN_GANGWAY.match(name)}):
        assert set(re.findall(r"gangway::(?:internal::)?(\w+)", name)) <= words, name
        assert "llvm::" not in name and "hwy::" not in name


def test_the_library_exports_just_the_internals_that_the_headers_need(tmp_path: Path) -> None:
    """Links all public inline code, and lets the linker drop what that does not reach."""
    source, script, probe = tmp_path / "probe.cc", tmp_path / "probe.map", tmp_path / "probe.so"
    source.write_text("".join(f'#include "{header}"\n' for header in HEADERS) + TEMPLATES)
    roots = "".join(f"_Z{n}7gangway{size}[A-Z]*;" for n in ("N", "NK") for size in ("?", "??"))
    script.write_text(f"{{ global: {roots} local: *; }};")
    # A user's build may have this sanitizer, which refers to the type information of each class.
    options = (
        "-fkeep-inline-functions",
        "-ffunction-sections",
        "-fdata-sections",
        "-fsanitize=vptr",
    )
    linking = ("-shared", "-fPIC", f"-Wl,--gc-sections,--version-script={script}")
    run(*CXX20, *options, *linking, source, "-o", probe)

    exported = symbols(LIBRARY, "-D", "--defined-only")
    needed = {name for name in symbols(probe, "-D", "--undefined-only") if IN_GANGWAY.match(name)}
    lacking = {name for name in needed - exported if "7gangway3Own" not in name}
    unused = {name for name in exported - symbols(probe) if IN_INTERNAL.match(name)}
    changes = [f"add {name}" for name in readable(lacking)]
    changes += [f"take out {name}" for name in readable(unused)]
    if changes:
        pytest.fail("\n".join(["exports.map is out of date:", *changes]), pytrace=False)


def test_the_library_links_no_framework_driver_or_llvm() -> None:
    needed = re.findall(r"\(NEEDED\).*\[(.*?)\.so", run("readelf", "-d", LIBRARY))
    allowed = r"libabsl_\w+|libhwy|lib(stdc\+\+|gcc_s|c|m|dl|rt|pthread)|ld-linux.*"
    assert "libabsl_status" in needed
    assert [name for name in needed if not re.fullmatch(allowed, name)] == []
    for name in symbols(LIBRARY, "-D", "--undefined-only"):
        assert not re.match(r"cu[A-Z]|TFE?_|_ZNK?(4llvm|3c10|2at|10tensorflow)", name)


def declarations(header: str) -> dict[str, list[str]]:
    """The tokens of each struct's members, and of each constant's value."""
    text = without_comments(header)
    found = re.findall(r"^typedef struct (\w+) \{(.*?)^\} \1;", text, re.DOTALL | re.MULTILINE)
    found += re.findall(r"(GW_\w+) = (.*),", text) + re.findall(r"#define (GW_\w+) (.+)", text)
    found += [(name, kind) for kind, name in re.findall(r"typedef (\w+) (\w+);", text)]
    return {name: re.findall(r"\w+|\S", body) for name, body in found}


@pytest.mark.parametrize("header", ["plugin_abi.h", "c_types.h"])
def test_the_plugin_abi_has_only_grown_since_its_first_release(header: str) -> None:
    first = declarations((FROZEN / header).read_text())
    now = declarations(HEADERS[f"gangway/{header}"])
    assert len(first) > 15
    for name, tokens in first.items():
        may_grow = "struct_size" in tokens
        assert (now[name][: len(tokens)] if may_grow else now[name]) == tokens, name
