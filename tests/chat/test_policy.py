"""What the side chat's model may do, and which files a shell command writes."""

import pytest

from harness.world import write
from inputlock import SCRIPT_LIMIT, ChatPolicy, Settings, WrittenFiles, written_by_script


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        ("echo hi > a; echo hi >>'b c' 2>d", ["a", "b c", "d"]),
        ("cat <<EOF >a\nit's\nEOF", ["a"]),
        ("make | tee -a log && rm -f x y", ["log", "x", "y"]),
        ("sed -i.bak s/a/b/ f", ["s/a/b/", "f"]),
        ("sed s/a/b/ f; cat g; grep x <h; ls 2>&1", []),
        ("cd src && cp ../a b", ["src/b", "src/b/a"]),
        ("cp a dir/", ["dir/a"]),
        ("sudo A=1 dd if=a of=b", ["b"]),
        ("git checkout -- f; git log", ["f"]),
        ("git reset --hard", ["."]),
        ("# don't\necho a > x\n# won't", ["x"]),
        ("echo hi # don't\ntime rm x", ["x"]),
        ("cat <<'E' >a\nit's > no\nE\nrm b # that's it", ["a", "b"]),
        ("git -C src checkout -- x", ["src/x"]),
        ("bash -c 'mv a b'", ["a", "b"]),
        ("(cd sub && make); echo x > a.py", ["a.py"]),
        ("(cd sub && rm b); echo $(cd c; pwd) > a.py", ["sub/b", "a.py"]),
        ("sudo -u me rm a.py", ["a.py"]),
        ("timeout -s KILL 5 env -u A rm a.py", ["a.py"]),
        ("git stash list; git stash show -p; git clean -nd; git rm -n x", []),
        ('timeout $T rm a; nice -n "$(nproc)" rm b', ["a", "b"]),
        ("git stash", ["."]),
        ("echo $((1<<2))\nrm a", ["a"]),
        ("cat <<<word\nrm a", ["a"]),
        ("echo 'rm a > b'", []),
    ],
)
def test_the_common_ways_of_writing(script, paths):
    assert written_by_script(script) == paths


@pytest.mark.parametrize("line", ["x=1<<a\n", "'", '"\\', "$(", "((", "a=b "])
def test_a_script_of_the_largest_size_is_read_whatever_it_repeats(line):
    script = "rm first\n" + line * (SCRIPT_LIMIT // len(line))
    assert written_by_script(script) == ["first"]


def lane_with(folder, **settings):
    write(folder / "inputlock/config.json", settings)
    return ChatPolicy(
        Settings({"XDG_CONFIG_HOME": str(folder), "PI_CODING_AGENT_DIR": str(folder)})
    )


@pytest.mark.parametrize("tool", ["bash", "edit", "write", "powershell", "herdr_process"])
def test_no_allowlist_admits_a_writing_tool(tmp_path, tool):
    policy = lane_with(tmp_path, readOnlyExtensionAllowlist=[tool, "my_search"])
    assert policy.is_allowlisted("my_search")
    assert not policy.is_allowlisted(tool)


def test_the_second_blocked_call_of_a_turn_ends_it(tmp_path):
    policy = lane_with(tmp_path)
    assert "bash is blocked in this side chat" in policy.block("bash")
    assert not policy.ends_the_turn
    assert "this turn ends here" in policy.block("write")
    assert policy.ends_the_turn
    policy.begin_turn()
    assert not policy.ends_the_turn


def test_the_reminder_tells_the_mode(tmp_path):
    policy = lane_with(tmp_path)
    assert "read-only" in policy.reminder()
    policy.switch_mode()
    assert "edit mode" in policy.reminder()
    assert "read-only" not in policy.reminder()


@pytest.mark.parametrize(
    ("tool", "arguments", "asks"),
    [
        ("write", {"path": "@src/../src/a.py"}, True),
        ("edit", {"path": "src/[post-id].py"}, False),
        ("bash", {"command": "rm -r src"}, True),
        ("bash", {"command": "rm src/*.py"}, True),
        ("bash", {"command": "cat src/a.py >/dev/null; rm sr"}, False),
    ],
)
def test_a_call_that_touches_the_main_agents_file_is_noticed(tool, arguments, asks):
    written = WrittenFiles()
    written.note_call("write", {"path": "src/a.py"}, "/p")
    assert written.touched_by(tool, arguments, "/p") == (["src/a.py"] if asks else [])


@pytest.mark.parametrize("before", [" ".join(map(str, range(300))), "x" * 70_000], ids=len)
def test_a_command_too_large_to_search_counts_as_touching_everything(before):
    written = WrittenFiles()
    written.note_call("write", {"path": "a.py"}, "/project")
    assert written.touched_by("bash", {"command": f"rm {before} a.py"}, "/project") == ["a.py"]
