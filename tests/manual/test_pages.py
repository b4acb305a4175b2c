"""The manual's links resolve, and its reference matches the argument parser."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from support.manual import PAGES, ROOT, get_anchors, get_code_blocks, get_links, parse_commands
from tomolens.cli.main import main

REFERENCE = ROOT / "docs" / "reference.md"
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in map(urlsplit, get_links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and link.fragment not in get_anchors(target)):
                broken_links.append(link.geturl())
    assert broken_links == []


def test_readme_links_every_page_and_every_image_is_used():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(get_links(PAGES[0]))
    linked_paths = {(page.parent / link).resolve() for page in PAGES for link in get_links(page)}
    assert {image_path.resolve() for image_path in (ROOT / "docs" / "images").glob("*.png")} <= linked_paths


@pytest.fixture
def help_texts(capsys, monkeypatch):
    """Each command's `--help`, with lines long enough that no flag is wrapped."""
    monkeypatch.setenv("COLUMNS", "1000")

    def get_help(*arguments):
        with pytest.raises(SystemExit):
            main([*arguments, "--help"])
        return capsys.readouterr().out

    return {name: get_help(name) for name in re.findall(r"^ {4}([\w-]+)", get_help(), re.MULTILINE)}


def test_reference_has_example_of_every_command(help_texts):
    examples = (
        arguments
        for language, text in get_code_blocks(REFERENCE)
        if language == "sh"
        for arguments in parse_commands(text)
    )
    assert {arguments[1] for arguments in examples if arguments[0] == "tomolens"} == set(help_texts)


def test_reference_documents_exactly_the_existing_flags(help_texts):
    documented_flags = set(re.findall(FLAG, REFERENCE.read_text("utf-8")))
    # The flags of the training settings are generated, and only `--help` lists them.
    option_sections = (
        text.partition("\nsettings:")[0].partition("\noptions:")[2] for text in help_texts.values()
    )
    assert {flag for text in option_sections for flag in re.findall(FLAG, text)} - documented_flags == set()
    assert documented_flags - set(re.findall(FLAG, "".join(help_texts.values()))) == {"--version"}
