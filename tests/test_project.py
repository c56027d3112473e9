"""The module's shape, the manual against the code, and each way of installing."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import inputlock
from harness import MODULE, PROJECT, TOOLS
from harness.terminals import TOGGLE

SOURCE = MODULE.read_text()
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def test_each_section_uses_only_those_above_it():
    banners = [
        (n, m[1])
        for n, line in enumerate(SOURCE.split("\n"), 1)
        if (m := re.match(r"# ==== (\w+)", line))
    ]
    assert [name for _, name in banners] == re.findall(r"(?m)^    ([A-Z]\w+)  ", inputlock.__doc__)

    def section(node):
        return sum(line < node.lineno for line, _ in banners)

    tree, defined = ast.parse(SOURCE), {}
    for statement in tree.body:
        targets = getattr(statement, "targets", [])
        names = [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
        for name in [*names, *filter(None, [getattr(statement, "name", "")])]:
            assert defined.setdefault(name, section(statement)) == section(statement), name
    used = []
    for statement in tree.body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        local = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
        local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        used += [node for node in names if node.id not in local]
    assert [(n.id, n.lineno) for n in used if defined.get(n.id, 0) > section(n)] == []
    assert set(defined) - {node.id for node in used} == set(), "nothing uses these"


def test_the_settings_page_has_every_key_with_its_default():
    rows = re.findall(
        r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", (PROJECT / "docs/settings.md").read_text()
    )
    assert {key: json.loads(default) for key, default in rows} == {
        key: setting.default for key, setting in inputlock.SCHEMA.items()
    }


def test_the_manual_names_every_field_of_an_agent_and_every_parameter_of_the_tool():
    for page, names in {
        "agents": inputlock.AGENT_FIELDS,
        "companion": inputlock.PROCESS_PARAMETERS,
    }.items():
        text = (PROJECT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_load(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"(?s)```json\n(.*?)```", page.read_text()):
        problems = []
        inputlock.check_layer(page.name, inputlock.flatten(json.loads(example)), problems)
        assert problems == []


@pytest.mark.parametrize(
    "version",
    [None, *(pytest.param(f"3.{minor}", marks=pytest.mark.pythons) for minor in range(9, 14))],
)
def test_the_lone_file_runs_with_no_packages_in_a_bare_locale(world, version):
    python = (TOOLS / "pythons" / version if version else Path(sys.executable)).resolve()
    assert python.exists(), f"Python {version} is missing; tests/run --pythons sets it up"
    world.env.update(LANG="C", TERM="unheard-of")
    copy = shutil.copy(MODULE, world.home)
    script = "echo '\U0001fae8 é'; read x; exit $x"
    terminal = world.pty(python, "-S", "-W", "error", copy, "--watch", "sh", "-c", script)
    terminal.expect("## WATCH")
    assert world.run(python, "-S", copy, "ctl", "status").stdout == "WATCH working\n"
    terminal.send(f"1{TOGGLE}7\r")
    assert terminal.wait() == 7


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installing_gives_a_command(world, way):
    for name in ("inputlock.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, world.project)
    # pip keeps the caller's environment, which says where packages come from.
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", world.root, world.project], check=True)
        (source,) = world.root.glob("inputlock-*.whl")
    else:
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            world.git(*step)
        source = f"git+file://{world.project}"
    venv = world.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*pip, "--python", venv / "bin/python", "install", source], check=True)
    shutil.rmtree(world.project)
    world.project.mkdir()
    assert sorted(Path(p).name.split("-")[0] for p in venv.glob("lib/*/*/*.dist-info")) == [
        "inputlock",
        "wcwidth",
    ]
    world.pty(venv / "bin/inputlock", "--watch", "cat").expect("WATCH")
