"""The network and its losses, as pure functions of parameters."""
