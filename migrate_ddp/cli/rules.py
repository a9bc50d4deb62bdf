"""`rules` and `explain`."""

import click

from migrate_ddp.errors import Refusal


@click.command()
def rules() -> None:
    """List the rules, in the order in which their fixes are applied."""
    from codemods.rules import RULES

    width = max(map(len, RULES), default=0)
    for rule in RULES.values():
        click.echo(f"{rule.name:{width}}  {rule.group:11}  {rule.title}")


@click.command()
@click.argument("rule")
def explain(rule: str) -> None:
    """Show what a rule finds, why it matters and how it is fixed."""
    import difflib

    from codemods.rules import RULES

    if rule not in RULES:
        close = difflib.get_close_matches(rule, RULES, n=1)
        hint = f"did you mean {close[0]}?" if close else "`migrate-ddp rules` lists them"
        raise Refusal(f"{rule!r} is not a rule; {hint}")
    click.echo(RULES[rule].page(), nl=False)
