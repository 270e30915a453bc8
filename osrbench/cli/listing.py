"""The `list` command."""

import click

from osrbench.errors import make_unknown_name_error


def _get_method_summaries() -> dict[str, str]:
    from osrbench.methods import METHODS

    return METHODS.get_summaries()


def _get_rule_summaries() -> dict[str, str]:
    from osrbench.scores import RULES

    return RULES.get_summaries()


def _get_protocol_summaries() -> dict[str, str]:
    from osrbench.splits import PROTOCOLS

    return {name: f"{protocol.source}: {protocol.summary} ({protocol.origin})" for name, protocol in PROTOCOLS.items()}


def _get_source_summaries() -> dict[str, str]:
    from osrbench.data import SOURCES

    return SOURCES.get_summaries()


SUMMARY_GETTERS = {
    "methods": _get_method_summaries,
    "rules": _get_rule_summaries,
    "protocols": _get_protocol_summaries,
    "sources": _get_source_summaries,
}


@click.command("list")
@click.argument("kind", metavar="|".join(SUMMARY_GETTERS))
def list_command(kind: str) -> None:
    """List the methods, rules, protocols or sources."""
    if kind not in SUMMARY_GETTERS:
        raise make_unknown_name_error("list of", kind, SUMMARY_GETTERS)
    summaries = SUMMARY_GETTERS[kind]()
    name_width = max(map(len, summaries))
    click.echo("\n".join(f"{name:{name_width}}  {summary}" for name, summary in summaries.items()))
