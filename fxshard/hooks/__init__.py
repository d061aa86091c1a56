"""Every lasting change that fxshard makes to torch or another library, where that has no extension point.

Each module says what it changes and why. All are written for torch 2.11 to 2.16, and leave plain tensors and other
backends as they were. `Job.current().hooks` lists those that are installed, and `Job.close()` undoes them.
"""
