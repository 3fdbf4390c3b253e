import pytest


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes exactly as given, and returns the path."""

    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def pictures(tmp_path):
    """Saves small images at relative paths, the nth in grey level 10 n, and returns the folder."""
    from PIL import Image

    def save(*names, size=(6, 4)):
        for number, name in enumerate(names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", size, (10 * number,) * 3).save(tmp_path / name, "PNG")
        return tmp_path

    return save
