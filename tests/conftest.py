def pytest_configure(config):
    """A process that only hands tests to its workers need not spend ten seconds on importing torch and MONAI."""
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")
