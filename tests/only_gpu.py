"""A pytest plugin that keeps only the tests which would run on a real GPU."""


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if "gpu" not in item.fixturenames])
    items[:] = [item for item in items if "gpu" in item.fixturenames]
