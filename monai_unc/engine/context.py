"""The config that MONAI is evaluating right now. It tells a config's expressions neither its ids nor its folder."""

from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_unc.models.bundle.running import nearest_caller


def current_workflow() -> ConfigWorkflow | None:
    """None where the config is evaluated by a parser alone."""
    workflow = nearest_caller(ConfigWorkflow)
    return workflow if workflow and workflow.parser is nearest_caller(ConfigParser) else None


def config_value(name: str) -> Any:
    """The value of an id, which the config need not declare for it to be set. None if it is not."""
    parser = nearest_caller(ConfigParser)
    return parser.get_parsed_content(name) if parser is not None and name in parser else None
