"""Which values keep units of their own until a factor brings them to their formula's scale."""

from snn_deploy.program import Pointwise, Program, Synapses


def in_users_units(program: Program) -> set[str]:
    """The input, and all that is made of it without weights. Its elements may differ by any factor."""
    names = {program.input.name}
    for node in program.nodes:
        if not isinstance(node, Synapses) and names.issuperset(node.inputs):
            names.add(node.name)
    return names


def only_scaled(node: Pointwise, may_offset: bool) -> set[str]:
    """The arguments that are only ever multiplied or divided by a constant.

    With `may_offset` a constant may be added first, as in (x - mean) / std; that sum is then among the names.
    """
    formula = node.formula
    others, offset_from = {formula.result, *node.updates.values()}, {}
    for result, function, operands in reversed(formula.instructions):
        by_constant = len(operands) == 2 and operands[1] in formula.constants
        offsets_argument = by_constant and function in ("add", "sub") and operands[0] in formula.arguments
        if may_offset and offsets_argument and result not in others:
            offset_from[result] = operands[0]
        elif not by_constant or function not in ("mul", "div"):
            others.update(operands)
    arguments = set(formula.arguments) - others
    return arguments | {result for result, argument in offset_from.items() if argument in arguments}
