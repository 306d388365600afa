import sys
import uuid

import pytest
from format_files import save


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Saves Python as a module in the working folder, and gives its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"job_{uuid.uuid4().hex}"
    yield lambda code: save(tmp_path / f"{name}.py", f"import feedline as fl\n{code}").stem
    sys.modules.pop(name, None)
