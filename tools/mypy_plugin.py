"""A mypy plugin that checks the keyword arguments of `FrozenModel.copy_with` against the model's fields."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT, Var
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import CallableType, Instance, get_proper_type


def build_signature(context: MethodSigContext) -> CallableType:
    """Return a signature with one optional keyword argument for each field of the receiver."""
    model = get_proper_type(context.type)
    if not isinstance(model, Instance):
        return context.default_signature
    field_types = {
        name: symbol.node.type
        for base in reversed(model.type.mro)
        if not base.fullname.startswith(("pydantic.", "builtins."))
        for name, symbol in base.names.items()
        if isinstance(symbol.node, Var) and symbol.node.type and not name.startswith(("_", "model_config"))
    }
    return context.default_signature.copy_modified(
        arg_names=list(field_types),
        arg_types=list(field_types.values()),
        arg_kinds=[ARG_NAMED_OPT] * len(field_types),
    )


class CopyWithPlugin(Plugin):
    """Replace the `**changes` of `copy_with` by the fields of the model that it is called on."""

    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], CallableType] | None:
        """Return the hook for `copy_with` methods of foldproof's classes."""
        return build_signature if fullname.startswith("foldproof.") and fullname.endswith(".copy_with") else None


def plugin(version: str) -> type[Plugin]:
    """Return the plugin class, as mypy's entry point."""
    return CopyWithPlugin
