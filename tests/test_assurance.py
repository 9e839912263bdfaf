"""The quick proofs and the quick exhaustive runs."""

import pytest

from assurance import exhaustive
from assurance.prove import CLAIMS


@pytest.mark.parametrize("name", [name for name, claim in CLAIMS.items() if claim.quick])
def test_a_claim_holds_and_fails_on_its_planted_fault(name):
    assert CLAIMS[name].holds()
    assert not CLAIMS[name].holds(with_fault=True)


@pytest.mark.parametrize("name", ["exponential", "reciprocal"])
def test_every_input_of_softmaxs_functions(name):
    passed, summary = exhaustive.CHECKS[name]()
    assert passed, summary
