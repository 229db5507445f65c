"""Real sites, joined by Flower's deployment runtime.

    coordinator ─ relay ─ SuperLink ─ nginx ═══ SuperNode ─ pinned ─ silo
    └───────── server, on loopback ─────┘       └──── site, on loopback ────┘

Flower carries bytes and nothing else. Only `relay` and `pinned` import it, each in a process of its own.
"""
