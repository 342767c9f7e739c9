import re

import pytest

from monai_unc import UncertaintyError
from monai_unc.models.hounsfield import check_hounsfield
from tests.models.ct_phantom import HOUNSFIELD, NOT_HOUNSFIELD, trunk


@pytest.mark.parametrize("form", HOUNSFIELD)
def test_a_ct_in_hounsfield_units_passes(form):
    check_hounsfield(HOUNSFIELD[form](trunk()))


@pytest.mark.parametrize("form", NOT_HOUNSFIELD)
def test_any_other_is_refused_with_the_cause(form):
    store, cause = NOT_HOUNSFIELD[form]
    with pytest.raises(UncertaintyError, match=re.escape(cause)):
        check_hounsfield(store(trunk()))
