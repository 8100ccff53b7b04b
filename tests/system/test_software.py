"""The digest of foldproof's source code."""

import pytest

from foldproof.system.software import compute_source_digest

FILES = ["top.py", "a/b/c/deep.py", "linked/module.py", "linked/inner/module.py", "a/page.html.jinja", "a/page.css"]


@pytest.fixture
def package(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (tmp_path / "link_target").mkdir()
    (package / "linked").symlink_to(tmp_path / "link_target")
    for name in FILES:
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text("original")
    return package


@pytest.mark.parametrize("name", FILES)
def test_each_change_to_source_file_changes_digest(package, name):
    path = package / name
    digests = [compute_source_digest(package)]
    path.write_text("edited")
    digests.append(compute_source_digest(package))
    path = path.rename(path.with_stem("renamed"))
    digests.append(compute_source_digest(package))
    path.unlink()
    digests.append(compute_source_digest(package))
    assert len(set(digests)) == 4


def test_source_digest_ignores_bytecode(package):
    expected = compute_source_digest(package)
    (package / "__pycache__").mkdir()
    (package / "__pycache__" / "top.pyc").write_bytes(b"compiled")
    assert compute_source_digest(package) == expected


def test_source_digest_ignores_package_location(package, tmp_path):
    expected = compute_source_digest(package)
    assert compute_source_digest(package.rename(tmp_path / "moved")) == expected
