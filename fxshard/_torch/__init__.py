"""Every private torch API that fxshard uses, so that a new torch release is checked in one place."""
