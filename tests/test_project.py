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
from harness import INPUTLOCK, MODULE, PROJECT, TOOLS
from harness.terminals import TOGGLE
from harness.world import write

SOURCE = MODULE.read_text()
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


TREE = ast.parse(SOURCE)
BANNERS = [
    (SOURCE.count("\n", 0, found.start()) + 1, found[1])
    for found in re.finditer(r"(?m)^# ==== (\w+)", SOURCE)
]
SECTIONS = [name for _, name in BANNERS]
TOUCHES_A_FILE = re.compile(
    r"open|os\.(?!path\.(join|basename|dirname|normpath|isabs)$|path$|fs(en|de)code|getpid)[\w.]+"
)
WAITS_OR_ACTS = re.compile(
    r"print|time\.(sleep|monotonic)|select\.\w+|socket\.\w+|termios\.\w+|signal\.[a-z]\w*"
    r"|os\.(kill\w*|wait\w*|fork|exec\w*|chdir|system|popen|pipe|read|write|setsid)"
)


def section(node):
    """Its index, or -1 for the imports."""
    return sum(line < node.lineno for line, _ in BANNERS) - 1


def sections_that_name(pattern):
    nodes = (node for node in ast.walk(TREE) if isinstance(node, (ast.Name, ast.Attribute)))
    return {section(node) for node in nodes if pattern.fullmatch(ast.unparse(node))}


def test_each_section_uses_only_those_above_it():
    assert SECTIONS == re.findall(r"(?m)^    ([A-Z]\w+)  ", inputlock.__doc__)
    defined = {}
    for statement in TREE.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        names = [target.id for target in targets if isinstance(target, ast.Name)]
        for name in [*names, *filter(None, [getattr(statement, "name", "")])]:
            assert name not in defined, f"{name} is defined twice"
            defined[name] = section(statement)
    used = []
    for statement in TREE.body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        local = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
        local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        used += [node for node in names if node.id not in local]
    assert [(n.id, n.lineno) for n in used if defined.get(n.id, -1) > section(n)] == []
    assert set(defined) - {node.id for node in used} == set(), "nothing uses these"


def test_each_section_touches_the_system_only_as_the_docstring_says():
    assert min(sections_that_name(TOUCHES_A_FILE)) == SECTIONS.index("Files")
    acting = {SECTIONS[index] for index in sections_that_name(WAITS_OR_ACTS)}
    assert min(map(SECTIONS.index, acting)) == SECTIONS.index("System")


def test_pis_api_is_named_only_in_pis_own_sections():
    texts = (node for node in ast.walk(TREE) if isinstance(node, ast.Constant))
    api = re.compile(r"(pi|ctx|tui|own)\.(?!json)|agent_(start|settled)|tool_execution|toolCall\b")
    naming = {SECTIONS[section(node)] for node in texts if api.match(str(node.value))}
    assert naming == {"PiLink", "PiChat", "Pi"}


def test_every_class_has_a_docstring():
    classes = (node for node in ast.walk(TREE) if isinstance(node, ast.ClassDef))
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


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
def test_links_lead_somewhere_and_examples_load(page, tmp_path):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"(?s)```json\n(.*?)```", page.read_text()):
        problems = []
        inputlock.read_layer(str(write(tmp_path / "example.json", json.loads(example))), problems)
        assert problems == []


@pytest.mark.parametrize(
    "version",
    [None, *(pytest.param(f"3.{minor}", marks=pytest.mark.pythons) for minor in range(9, 16))],
)
def test_the_lone_file_runs_with_no_packages_in_a_bare_locale(world, version):
    python = (TOOLS / "pythons" / version if version else Path(sys.executable)).resolve()
    assert python.exists(), f"Python {version} is missing; tests/run --pythons sets it up"
    world.env.update(LANG="C", TERM="unheard-of")
    copy = shutil.copy(MODULE, world.home)
    assert "LC_CTYPE" not in world.run(python, "-S", copy, "env", check=True).stdout
    users_own = {**world.env, "LC_CTYPE": "C.UTF-8"}
    assert "LC_CTYPE=C.UTF-8" in world.run(python, "-S", copy, "env", env=users_own).stdout
    script = "echo '\U0001fae8 é'; read x; exit $x"
    terminal = world.pty(python, "-S", "-W", "error", copy, "--watch", "sh", "-c", script)
    terminal.expect("## WATCH")
    assert world.run(python, "-S", copy, "ctl", "status").stdout == "WATCH working\n"
    terminal.send(f"1\x03{TOGGLE}7\r")
    assert terminal.wait() == 7


def test_install_gives_a_copied_file_a_command(world):
    copy = shutil.copy(MODULE, write(world.home / "dot files/keep", "").parent)
    command = world.home / ".local/bin/inputlock"
    said = world.run(sys.executable, copy, "--install").stdout
    assert "is not on your PATH" in said
    write(world.project / "json.py", "raise SystemExit('the project was imported')")
    world.pty(command, "--watch", "cat").expect("WATCH")
    assert list(world.home.glob("dot files/__pycache__/inputlock.*.pyc"))
    world.env["PATH"] += f":{command.parent}/"
    again = world.run(sys.executable, MODULE, "--install")
    assert again.returncode == 0 and "is not on your PATH" not in again.stdout
    assert str(MODULE) in command.read_text()


@pytest.mark.parametrize("is_link", [False, True])
def test_install_overwrites_nothing_that_it_did_not_write(world, is_link):
    command = write(world.home / ".local/bin/inputlock", "mine")
    if is_link:
        command.unlink()
        command.symlink_to("nowhere")
    refused = world.run(*INPUTLOCK, "--install")
    assert refused.returncode == 1 and "did not write it" in refused.stderr
    assert command.is_symlink() if is_link else command.read_text() == "mine"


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
