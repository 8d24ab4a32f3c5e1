"""What can be checked of the manual without running it."""

import re
import runpy

import pytest

from tests.manual.pages import FENCE, PAGES, ROOT, blocks, first_line_not_printed, read


def links(page):
    """Each relative link of a page, as the path of its target and its anchor."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page))
    return [(((ROOT / page).parent / file).resolve() if file else ROOT / page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests_by_its_fence(page):
    assert {block.language for block in blocks(page)} <= {"sh", "python", "toml", "console", "text"}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), anchor


def test_the_tables_of_keys_are_those_of_the_config_classes():
    generated = runpy.run_path(ROOT / "docs/generate_keys.py")["page"]()
    assert read("docs/reference/keys.md") == generated, "run `make docs`"


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []


@pytest.mark.parametrize("name", ["my_attention", "my_mixer", "my_bias", "my_optimiser", "my_model"])
def test_a_worked_example_is_its_file(name):
    shown = [block for page in ("part", "mixer", "model") for block in blocks(f"docs/how-to/own-{page}.md")]
    assert read(f"examples/{name}.py") in [block.text for block in shown]


def test_the_rows_that_introduce_own_data_are_in_its_file():
    sample = blocks("docs/how-to/own-data.md", "text")[0].text
    assert set(sample.splitlines()) <= set(read("examples/reviews.csv").splitlines())


def test_every_target_of_make_that_a_page_names_exists():
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z-]+)", read(page), re.M)}
    assert "test" in named
    assert named <= set(re.findall(r"^([a-z-]+):", read("Makefile"), re.M))


PRINTED = "3 cells x 6 seeds\nTrained in 2.5 s\n\nparams  loss\n 3,504  0.348\nWorse: none, by\n  0.652.\n"


@pytest.mark.parametrize(
    ("shown", "wrong_line"),
    [
        (PRINTED, None),
        ("3 cells x 6 seeds\n...\n3,504 0.351\nWorse: none, by 0.6.\n", None),
        ("3 cells x 6 seeds\nparams  loss\n", "params  loss"),
        ("params  loss\n...\n3 cells x 6 seeds\n", "3 cells x 6 seeds"),
        ("params  loss\n 3,600  0.348\n", " 3,600  0.348"),
        ("Better: none, by 0.652.\n", "Better: none, by 0.652."),
        ("3 cells x 6 seed\n", "3 cells x 6 seed"),
    ],
    ids=["all", "other numbers", "a gap", "another order", "another size", "another word", "part of a word"],
)
def test_shown_output_may_differ_only_in_spaces_and_in_what_varies(shown, wrong_line):
    assert first_line_not_printed(shown, PRINTED, varies=[r"\d\.\d+"]) == wrong_line
