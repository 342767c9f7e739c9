import inspect
import re

import pytest

import monai_unc


@pytest.mark.parametrize("name", monai_unc.__all__)
def test_each_public_name_has_a_docstring_with_its_arguments(name):
    public = getattr(monai_unc, name)
    assert public.__doc__
    if inspect.isfunction(public) or inspect.isfunction(public.__init__):
        arguments = inspect.signature(public.__init__ if isinstance(public, type) else public).parameters
        described = re.findall(r"^\s+\**([\w, ]+): ", public.__doc__, re.MULTILINE)
        assert set(arguments) - {"self"} <= set(", ".join(described).split(", "))
