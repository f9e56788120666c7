import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt

import phikernels as phi
from docs import snippet_runner
from phikernels.cli import main

ROOT = Path(__file__).parents[2]
VARIABLE = r"PHIKERNELS_[A-Z][A-Z_]*"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippets(page, folder):
    command = [sys.executable, "-P", snippet_runner.__file__, page]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    tokens = parse(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    spans = [child for token in parse(page) for child in token.children or ()]
    for link in filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans)):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", list(filter(snippet_runner.python_blocks, PAGES)), ids=lambda page: page.name)
def test_snippets_run_as_they_stand(page, tmp_path):
    result = run_snippets(page, tmp_path)
    if result.returncode == snippet_runner.SKIPPED:
        pytest.skip(result.stdout.splitlines()[-1])
    assert result.returncode == 0, result.stdout


def test_a_failing_snippet_is_reported_at_its_line_on_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\ngpu = 1\n```\n\n- A list:\n\n  ```python\n  assert gpu == 2\n  ```\n")
    result = run_snippets(page, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 8' in result.stdout
    assert "AssertionError" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n\n[a](#the-top) [b](page.md#bottom) ![c](gone.png) `[d](code)`\n")
    assert list(broken_links(page)) == ["page.md#bottom", "gone.png"]


def test_the_operators_page_is_up_to_date():
    tool = runpy.run_path(str(ROOT / "tools" / "operators_page.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["render"](), "run python tools/operators_page.py"


@pytest.mark.parametrize("name", main.list_commands(None))
def test_the_command_line_page_gives_every_option(name):
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    options = [each.opts[0] for each in main.get_command(None, name).params if isinstance(each, click.Option)]
    assert f"phikernels {name}" in section
    assert [option for option in options if option not in section] == []


def variables_in(*folders):
    text = "".join(path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return set(re.findall(VARIABLE, text))


def test_each_environment_variable_is_in_a_table_on_one_page():
    def rows(page):
        return set(re.findall(rf"^\| `({VARIABLE})", page.read_text(encoding="utf-8"), re.MULTILINE))

    for_users = variables_in("phikernels", "plugins/phikernels_cpu", "plugins/phikernels_cuda")
    assert {"PHIKERNELS_THREADS", "PHIKERNELS_VERIFY"} < for_users
    assert rows(ROOT / "docs" / "command-line.md") == for_users
    assert rows(ROOT / "docs" / "code-layout.md") == variables_in("tests", "tools", "plugins") - for_users
    assert [page.name for page in PAGES if rows(page)] == ["code-layout.md", "command-line.md"]


def test_every_method_of_a_place_and_every_rule_of_an_op_has_a_docstring():
    methods = [each for name, each in vars(phi.PlaceKind).items() if callable(each) and not name.startswith("_")]
    assert methods and [each.__name__ for each in methods if not each.__doc__] == []
    rules = list(inspect.signature(phi.define_op).parameters)[1:]
    assert [rule for rule in rules if not re.search(rf"^ *{rule}: ", phi.define_op.__doc__, re.MULTILINE)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize(("removed", "statuses"), [("", [0, 0, 0]), ("out *= scale", [0, 1, 1])])
def test_the_tutorials_plugin_passes_check_until_it_is_broken(tmp_path, removed, statuses):
    page = ROOT / "docs" / "tutorial.md"
    text, (*steps, last_step) = page.read_text(encoding="utf-8"), snippet_runner.python_blocks(page)
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    (project / "phikernels_rows.py").write_text("".join(steps).replace(removed, ""))
    (project / "call.py").write_text(last_step)
    (project / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=project, check=True)
    shutil.unpack_archive(next(project.glob("dist/*.whl")), site, "zip")
    commands = [["-m", *shlex.split(each)] for each in re.findall(r"^phikernels check.*", text, re.MULTILINE)]
    runs = [subprocess.run([sys.executable, *each], cwd=site) for each in [*commands, ["-c", last_step]]]
    assert [run.returncode for run in runs] == statuses
