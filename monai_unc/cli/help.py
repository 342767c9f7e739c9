"""Help that names what to type. Typer's own shows Python's types, as in ``--resume <bool>``."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


def _without_types(parameters: list[Any]) -> list[Any]:
    for each in parameters:
        if each.param_type_name == "argument":
            each.display_type_rich = lambda ctx: None
        elif each.is_flag:
            each.metavar = ""
    return parameters


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class PlainCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """What must be given, and then the rest."""
        parameters: list[Any] = [each for each in self.params if not getattr(each, "hidden", False)]
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        return [
            *(each.metavar if each.required else f"[{each.metavar}]" for each in arguments),
            *(f"{each.opts[-1]} {each.metavar}" for each in parameters if each.required and each not in arguments),
            "[OPTIONS]",
        ]
