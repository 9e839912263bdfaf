"""What the tests of arbitrary and damaged input share."""

import time
import traceback
import tracemalloc
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bwgmma

MAX_SECONDS, MAX_BYTES = 3, 48 << 20
_answers = set()


def cases(count):
    """So many in `make test`, and twenty times as many in `make test-long`.

    A test that asks `is_accepted` fails unless some answer was yes, so a reader cannot pass by refusing everything.
    """

    def decorate(test):
        @pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.slow)])
        def run(times):
            _answers.clear()
            settings(max_examples=count * times, suppress_health_check=list(HealthCheck))(test)()
            assert _answers != {False}, "every input was refused"

        return run

    return decorate


def is_accepted(value):
    _answers.add(value is not None)
    return value is not None


def outcome(read, *arguments, **options):
    """The value, or None after a refusal: an error that the product raised itself, and no warning."""
    start = time.thread_time()
    tracemalloc.start()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return read(*arguments, **options)
    except (ValueError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not frame.line.startswith("raise") or Path(bwgmma.__file__).parent not in Path(frame.filename).parents:
            raise
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not [str(each.message) for each in caught if each.category is not ResourceWarning]
        assert peak < MAX_BYTES and time.thread_time() - start < MAX_SECONDS
