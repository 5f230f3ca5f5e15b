import shutil

import pytest

from turnwheel import open_store
from turnwheel.testing import StoreContract


class TestFolderStore(StoreContract):
    one_machine = True

    @pytest.fixture
    def store(self, tmp_path):
        return open_store(f"folder:{tmp_path / 'runs'}")

    @pytest.fixture
    def reopen(self, tmp_path):
        return lambda: open_store(f"folder:{tmp_path / 'runs'}")

    @pytest.fixture
    def break_storage(self, tmp_path):
        return lambda: shutil.rmtree(tmp_path / "runs")
