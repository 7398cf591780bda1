"""Functions that a factory makes, such as `pb.exp`, which in the source are only assignments."""

import inspect

import griffe


class MadeFunctions(griffe.Extension):
    def on_module_members(self, *, mod, **_):
        for name, member in list(mod.members.items()):
            if member.is_alias or not member.is_attribute or name.startswith("_"):
                continue
            if not isinstance(member.value, griffe.ExprCall):
                continue
            if inspect.isfunction(made := griffe.dynamic_import(member.path)):
                parameters = inspect.signature(made).parameters.values()
                function = griffe.Function(
                    name,
                    parameters=griffe.Parameters(*map(_parameter, parameters)),
                    docstring=griffe.Docstring(made.__doc__ or ""),
                )
                mod.set_member(name, function)


def _parameter(parameter):
    kind = griffe.ParameterKind(parameter.kind.description)
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=kind, default=default)
