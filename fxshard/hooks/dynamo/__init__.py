"""Hooks in Dynamo, where it would differ from eager or leave a model out. They act in fxshard's calls only."""
