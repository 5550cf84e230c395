"""Offline datasets as steps: one `Transition` of NumPy arrays `[N]`, episode after episode, each end flagged."""

__all__: list[str] = []
