"""The one trainer, which serves clients, the server and evaluation."""
