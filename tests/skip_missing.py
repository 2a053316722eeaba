"""A pytest plugin for machines where nothing can be installed: a test that lacks a package is skipped, by its name."""

import importlib.util

import pytest

ABSENT = [
    name for name in ("nixl", "redis", "obstore", "zstandard", "transformers") if importlib.util.find_spec(name) is None
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        from blockmgr import UnavailableError

        if isinstance(error, UnavailableError | ImportError):
            for name in ABSENT:
                if name in str(error).lower():
                    pytest.skip(f"needs {name}")
        raise


pytest_runtest_setup = pytest_runtest_call
