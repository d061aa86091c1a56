"""From a Dynamo graph and its arguments to a plan and compiled code."""
