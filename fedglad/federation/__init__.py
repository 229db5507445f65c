"""Clients, the server and the round loop between them."""
