"""Files that appear whole or not at all, and a run's folder."""

from pathlib import Path

import pytest

from sparse_attn.outputs import MANIFEST, RunFolder, locked, staging


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def write(place, **files):
    with place as scratch:
        for name, text in files.items():
            (scratch / name).write_text(text)


@pytest.mark.parametrize("failing", range(5))
def test_old_and_new_files_never_stand_together_and_an_error_restores_the_old(tmp_path, monkeypatch, failing):
    write(staging(tmp_path), config="old", shard1="old", shard2="old", notes="mine")
    before, replace, seen = contents(tmp_path), Path.replace, []

    def interrupted(source, target):
        seen.append({file.read_text() for file in tmp_path.iterdir() if file.is_file()})
        if len(seen) == failing + 1:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(staging(tmp_path, supersedes=["shard*"]), config="new", shard1="new")
    assert contents(tmp_path) == before
    write(staging(tmp_path, supersedes=["shard*"]), config="new", shard1="new")
    assert contents(tmp_path) == {"config": "new", "shard1": "new", "notes": "mine"}
    assert not any({"old", "new"} <= texts for texts in seen)


def test_a_folder_is_not_replaced_by_a_file(tmp_path):
    write(staging(tmp_path / "a"), notes="mine")
    with pytest.raises(ValueError, match="got a folder"):
        write(staging(tmp_path), a="new", b="new")
    assert contents(tmp_path) == {"a/notes": "mine"}


def test_a_run_replaces_only_its_own_unchanged_files(tmp_path):
    run = RunFolder(tmp_path, "one")
    write(run.write(), own="first", edited="first")
    write(RunFolder(tmp_path, "two").write(), other="theirs")
    (tmp_path / "edited").write_text("mine")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    before = contents(tmp_path)
    for name, reason in [("edited", "been changed"), ("other", "did not write"), ("notes", "did not write")]:
        with pytest.raises(ValueError, match=reason):
            run.check([name])
        with pytest.raises(ValueError, match=reason):
            write(run.write(), own="second", **{name: "second"})
    with pytest.raises(ValueError, match="did not write"):
        write(run.write(), link="second")
    assert contents(tmp_path) == before
    write(run.write(), own="second")
    assert contents(tmp_path) == before | {"own": "second"}


def test_a_run_goes_on_after_a_failure_between_the_manifest_and_the_file(tmp_path, monkeypatch):
    run, replace = RunFolder(tmp_path, "one"), Path.replace
    write(run.write(), own="first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda old, new: replace(old, new) if new.name == MANIFEST else 1 / 0)
        write(run.write(), own="second")
    write(run.write(), own="third")
    assert contents(tmp_path) == {"own": "third"}


def test_an_inherited_file_is_kept_once(tmp_path):
    (tmp_path / "gate").write_text("inherited")
    run = RunFolder(tmp_path, "one")
    for text in ("first", "second"):
        run.inherit(["gate"])
        write(run.write(), gate=text)
    assert contents(tmp_path) == {"gate": "second", "gate.v1": "inherited"}


def test_removing_spares_what_the_user_added_or_changed(tmp_path):
    run = RunFolder(tmp_path, "one")
    for name in ("touched", "untouched"):
        write(staging(tmp_path / name), a="ours", b="ours")
        run.record(name)
    write(staging(tmp_path / "touched"), b="mine", c="mine")
    run.remove("touched")
    run.remove("untouched")
    assert contents(tmp_path) == {"touched/b": "mine", "touched/c": "mine"}
    assert not (tmp_path / "untouched").exists()


def test_a_file_under_the_manifests_name_is_spared(tmp_path):
    (tmp_path / MANIFEST).write_text('["mine"]')
    with pytest.raises(ValueError, match="not a list of a run's files"):
        write(RunFolder(tmp_path, "one").write(), own="first")
    assert (tmp_path / MANIFEST).read_text() == '["mine"]'


def test_two_runs_cannot_hold_a_folder_at_once(tmp_path):
    with locked(tmp_path), pytest.raises(ValueError, match="another run"), locked(tmp_path):
        pass
