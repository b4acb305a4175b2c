import tomolens
from tomolens.workflows.execution.provenance import get_build_id


def test_build_id_covers_new_packages_and_ignores_the_installation_path(tmp_path, monkeypatch):
    def compute_build_id(installation, sources):
        for name, source in sources.items():
            (path := tmp_path / installation / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.setattr(tomolens, "__file__", str(tmp_path / installation / "__init__.py"))
        return get_build_id.__wrapped__()

    sources = {"core/stack.py": "x = 1"}
    original = compute_build_id("original", sources)
    assert compute_build_id("moved", sources) == original
    assert compute_build_id("edited", {"core/stack.py": "x = 2"}) != original
    assert compute_build_id("extended", sources | {"new_package/nested/module.py": "y = 1"}) != original
