"""Computing the tables of a rotary position embedding once.

Inductor would compute each sine and cosine again for every head of every layer.
"""

from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node

from .graphs import add_traced, aten, fake, is_elementwise, stored


def _finished(table: Node) -> Node:
    """After the scaling and the cast that follow it."""
    while len(table.users) == 1:
        (reader,) = table.users
        if not is_elementwise(reader) or reader.all_input_nodes != [table]:
            break
        table = reader
    return table


def store_tables(graph: Graph, anywhere: bool = False) -> None:
    """It is for a GPU, but `anywhere` overrules that."""
    for target in (aten.cos.default, aten.sin.default):
        for table in map(_finished, graph.find_nodes(op="call_function", target=target)):
            # Each of these gives it an axis of heads.
            readers = [user for user in table.users if user.target is aten.unsqueeze.default]
            if (
                readers
                and (anywhere or fake(table).is_cuda)
                and is_contiguous_or_false(fake(table))
            ):
                kept = add_traced(min(readers), stored, table)
                for reader in readers:
                    reader.replace_input_with(table, kept)
