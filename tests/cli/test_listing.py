import pytest

from osrbench.splits import PROTOCOLS
from tests.helpers.commands import run_cli
from tests.helpers.outputs import DIGITS_PROTOCOL


def get_summaries(kind):
    return dict(line.split(maxsplit=1) for line in run_cli("list", kind).stdout.splitlines())


@pytest.mark.parametrize(
    ("kind", "name"), [("methods", "ggr"), ("rules", "max-logit"), ("protocols", DIGITS_PROTOCOL), ("sources", "hub")]
)
def test_list_describes_each_name(kind, name):
    assert name in get_summaries(kind)


def test_list_protocols_shows_source_and_origin():
    summaries = get_summaries("protocols")
    assert summaries.keys() == PROTOCOLS.keys()
    for name, protocol in PROTOCOLS.items():
        assert summaries[name].startswith(f"{protocol.source}: ")
        assert protocol.origin in summaries[name]
