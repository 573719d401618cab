import pytest

from fleet_rlm.testing import ProviderContract


class TestSsh(ProviderContract):
    @pytest.fixture
    def provider(self):
        return "ssh"
