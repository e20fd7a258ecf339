import pytest
from sklearn.utils import estimator_checks as checks

from bpformat.estimators.bitpaths import BitpathsClassifier, BitpathsEncoder, BitpathsRegressor
from bpformat.estimators.ercp import ERCPEncoder

pytestmark = pytest.mark.filterwarnings("ignore::bpformat.Notice")

ENCODERS = [BitpathsEncoder(3, 3), ERCPEncoder(3, 3), ERCPEncoder(3, 3, weighted=True, max_share=0.9)]


@checks.parametrize_with_checks([*ENCODERS, BitpathsClassifier(5, 4), BitpathsRegressor(5, 4)])
def test_estimators_pass_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
    ],
)
def test_encoders_pass_sklearn_feature_name_and_set_output_checks(encoder, check):
    check(type(encoder).__name__, encoder)
