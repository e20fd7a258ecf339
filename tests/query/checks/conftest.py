import pytest

from tests.query.checks.samples import SOURCES, make_table, write_dataset


@pytest.fixture(scope="package")
def datasets(tmp_path_factory):
    """The same rows, by the source of their reference distributions."""
    return {
        source: write_dataset(make_table(3000), tmp_path_factory.mktemp("checks") / "a", source) for source in SOURCES
    }


@pytest.fixture(params=SOURCES)
def dataset(request, datasets):
    return datasets[request.param]
