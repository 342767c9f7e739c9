import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that name a GPU, and no others")


def pytest_configure(config):
    """Every test runs on the CPU, also in the processes that it starts, unless it is marked ``gpu``."""
    config.addinivalue_line("markers", "gpu: runs on a real GPU, under --gpu")
    config.addinivalue_line("markers", "pictures: the module's runs draw real histograms and pictures, not stand-ins")
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # A process that only hands tests to its workers need not spend ten seconds on importing torch and MONAI.
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_modifyitems(config, items):
    for item in items:
        needs_gpu = item.get_closest_marker("gpu") is not None
        if needs_gpu != config.getoption("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU, and --gpu" if needs_gpu else "runs on the CPU"))
