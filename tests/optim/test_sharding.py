import pytest

from tests.launching import torchrun


@pytest.mark.slow
def test_muon_and_8_bit_adamw_take_shares_of_any_layout():
    torchrun(3, "tests.optim.odd_layouts").finish(timeout=600)
