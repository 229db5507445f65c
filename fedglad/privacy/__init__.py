"""Differential privacy: accounting, ledgers, secret randomness, clipping and DP-SGD.

Opacus takes seconds to import, so only `prv` and `optimizer` do so at once, and both are imported on use.
"""
