"""From a Dynamo graph to a global `Graph`, through AOTAutograd on plain fake tensors of the whole shapes."""

from fxshard.capture.aot import Capture, capture
from fxshard.capture.mutations import Mutations, find_mutations, reads_storage
from fxshard.capture.signature import Constant, Root, Signature, View

__all__ = [
    "Capture",
    "Constant",
    "Mutations",
    "Root",
    "Signature",
    "View",
    "capture",
    "find_mutations",
    "reads_storage",
]
