"""Prunes a classifier's last layer to the first token, the only one that its head reads."""

from typing import Any

from runner.backends.openvino.library import ops

_ELEMENTWISE = ("Add", "Multiply", "Gelu", "Relu", "Tanh", "Swish")


def prune(model: Any) -> None:
    """If the head takes `hidden[:, 0]`, drops the other tokens right after the last attention."""
    nodes = model.get_ordered_ops()
    heads = set(filter(_takes_first_token, nodes))
    tail: set[Any] = set()
    for node in filter(_is_per_token, reversed(nodes)):
        if {port.get_node() for port in node.output(0).get_target_inputs()} <= heads | tail:
            tail.add(node)
    for port in (port for node in tail for port in node.inputs()):
        source = port.get_source_output()
        if _rank(port) == 3 and source.get_node() not in tail:
            port.replace_source_output(ops.slice(source, [0], [1], [1], [1]).output(0))
    model.validate_nodes_and_infer_types()


def _takes_first_token(node: Any) -> bool:
    is_gather = node.get_type_name() == "Gather" and _rank(node.input(0)) == 3
    return is_gather and (_constant(node, 1), _constant(node, 2)) == (0, 1)


def _is_per_token(node: Any) -> bool:
    """Whether each token's output depends on that token alone."""
    kind = node.get_type_name()
    if kind not in (*_ELEMENTWISE, "MatMul", "MVN") or _rank(node.output(0)) != 3:
        return False
    if kind == "MatMul":
        return _rank(node.input(1)) == 2 and not node.get_attributes()["transpose_a"]
    if kind == "MVN":
        return _constant(node, 1) in ([-1], [2])
    return all(_rank(port) != 2 for port in node.inputs())


def _constant(node: Any, index: int) -> Any:
    source = node.input_value(index).get_node()
    return source.data.tolist() if source.get_type_name() == "Constant" else None


def _rank(port: Any) -> int | None:
    rank = port.get_partial_shape().rank
    return int(rank.get_length()) if rank.is_static else None
