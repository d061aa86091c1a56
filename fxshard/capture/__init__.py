"""From a Dynamo graph to a global `Graph`, through AOTAutograd on plain fake tensors of the whole shapes."""

from fxshard.capture.aot import Capture, capture
from fxshard.capture.mutations import Rehearsal, reads_storage, rehearse
from fxshard.capture.signature import Constant, Root, Signature, View

__all__ = ["Capture", "Constant", "Rehearsal", "Root", "Signature", "View", "capture", "reads_storage", "rehearse"]
