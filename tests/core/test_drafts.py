import errno
import os
import stat

import pytest

from phikernels.core.drafts import drafted


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("before", [{}, {"out.txt": "old"}])
def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, before, failure):
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(type(failure)), drafted(tmp_path / "out.txt") as draft:
        draft.write_text("ha")
        raise failure
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == before


def test_a_file_is_replaced_through_its_link_and_keeps_its_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link.txt"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    with drafted(link) as draft:
        assert draft.name == "link.txt"
        draft.write_text("new")
    assert link.is_symlink() and real.read_text() == "new" and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with drafted(pipe) as draft:
            draft.write_text("text")
        assert reader.read() == "text" and pipe.is_fifo()


def test_an_error_names_the_path_that_was_asked_for(tmp_path):
    path = tmp_path / "absent" / "out.txt"
    with pytest.raises(FileNotFoundError) as caught, drafted(path):
        pass
    assert caught.value.filename == str(path)
