"""Checks that the snippets of the manual are cut from code that is built, and follows its links.

A snippet is found in one source file, paragraph by paragraph and in order. Comments and layout may
differ, and a line `// ...` skips code. tests/python/manual_test.py runs the Python snippets.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("bridge", "examples", "gpu_runtime", "host_runtime", "registry", "tests", "tools")
# For each language: its files, and what starts a comment.
LANGUAGES = {
    "c": (("*.c", "*.h"), "//"),
    "cpp": (("*.cc", "*.h"), "//"),
    "cmake": (("CMakeLists.txt",), "#"),
    "meson": (("meson.build",), "#"),
}
NOT_COMPILED = ("", "ini", "json", "mermaid", "python", "sh", "text")


def snippets() -> Iterator[object]:
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(r"^ *```(\S*)\n(.*?)^ *```$", text, re.DOTALL | re.MULTILINE):
            if block[1] not in NOT_COMPILED:
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(block[1], block[2], id=f"{page.name}:{line}")


def is_cut_from(snippet: str, source: str, comment: str) -> bool:
    def squeezed(code: str) -> str:
        return re.sub(rf"{comment}.*|\s", "", code)

    rest = squeezed(source)
    for paragraph in filter(None, map(squeezed, re.split(rf"\n\s*\n|{comment} \.\.\.", snippet))):
        _, found, rest = rest.partition(paragraph)
        if not found:
            return False
    return True


def test_a_snippet_that_has_drifted_is_noticed() -> None:
    source = "int a = 1;  // one\nint b = 2;\nint c =\n    3;\n"
    assert is_cut_from("int a = 1;\n// ...\nint c = 3;  // three\n", source, "//")
    assert not is_cut_from("int a = 1;\nint c = 3;\n", source, "//")
    assert not is_cut_from("int c = 3;\n\nint a = 1;\n", source, "//")


@pytest.mark.parametrize(("language", "snippet"), list(snippets()))
def test_a_snippet_is_cut_from_a_source(language: str, snippet: str) -> None:
    patterns, comment = LANGUAGES[language]
    files = (file for top in FOLDERS for kind in patterns for file in (ROOT / top).rglob(kind))
    if not any(is_cut_from(snippet, file.read_text(), comment) for file in files):
        pytest.fail(f"no example or test has this code. Add it to one:\n{snippet}", pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page: Path) -> None:
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
