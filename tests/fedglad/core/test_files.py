import json

import pytest
from PIL import Image, PngImagePlugin

from fedglad.core.errors import InputError
from fedglad.core.files import PNG_KIND, check_destination, write_json

KIND = "fedglad partition"


def test_a_new_path_and_an_earlier_output_may_be_written(tmp_path):
    check_destination(tmp_path / "new" / "folder" / "a.json", KIND)
    write_json(tmp_path / "a.json", {"format": 1, "kind": KIND})
    (tmp_path / "wide.json").write_text(json.dumps({"kind": KIND}, separators=",:"), encoding="utf-16")
    (text := PngImagePlugin.PngInfo()).add_text(PNG_KIND, KIND)
    Image.new("L", (4, 4)).save(tmp_path / "a.png", pnginfo=text)
    for name in ("a.json", "wide.json", "a.png"):
        check_destination(tmp_path / name, KIND)
        with pytest.raises(InputError, match="not an earlier output"):
            check_destination(tmp_path / name, "fedglad report")
        with pytest.raises(InputError, match="replaces nothing"):
            check_destination(tmp_path / name)


def test_nothing_else_may_be_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text(f'Run "{KIND}" first.')
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "an unmounted disk")
    Image.new("L", (4, 4)).save(tmp_path / "photo.png")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="exists"):
            check_destination(path, KIND)
    with pytest.raises(InputError, match=r"notes\.txt is a file"):
        check_destination(tmp_path / "notes.txt" / "below" / "a.json", KIND)
