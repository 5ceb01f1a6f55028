"""Every example in the docs runs or loads. Time budgets are cut, and nothing else is changed."""

import re
import shutil

import api_page
import pytest
from helpers import ROOT
from ruamel.yaml import YAML

import fieldflow as ff
from fieldflow.pipeline.loading import config_from

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("configs", "systems"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "systems/alanine_dipeptide/structure.pdb", tmp_path)
    (tmp_path / "my_model.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.long
@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, checkout, capsys):
    exec(code.replace("seconds=60", "seconds=5"), {})
    assert re.search(r"\d\(\d\d\)", capsys.readouterr().out), "it should print an estimate"


@pytest.mark.parametrize("text", blocks("yaml"))
def test_config_examples(text, checkout):
    content = YAML().load(text)
    molecule = YAML().load(ROOT / "systems/alanine_dipeptide/system.yaml")
    if "variables" in content:
        content = {"system": {**molecule, **content}}
    config = config_from({"system": molecule, **content}, checkout / "run.yaml")
    assert isinstance(config.system, ff.Definition)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)  # SMILES can look like a link
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_is_current_and_whole():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.page(), "run scripts/api_page.py"
    assert sorted(" ".join(api_page.SECTIONS.values()).split()) == sorted(ff.__all__)
    assert not re.search(r"`: $", api_page.page(), re.M), "a member has no docstring"
