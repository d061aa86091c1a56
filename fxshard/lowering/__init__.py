"""From a plan to one rank's compiled code."""
