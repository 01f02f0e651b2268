"""The Python examples of the README and the manual run as they are written."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/api.md", "docs/support.md", "docs/tuning.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/python")
    import checkpoint_files

    (tmp_path / "gpt-oss-20b").mkdir()
    checkpoint_files.gpt_oss().write(tmp_path / "gpt-oss-20b")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    assert code
    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), {})


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
