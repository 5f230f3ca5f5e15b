import pytest

from turnwheel import open_store
from turnwheel.testing import StoreContract


class TestFolderStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return open_store(f"folder:{tmp_path / 'runs'}")
