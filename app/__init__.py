"""The user interfaces: the commands, the server and the page."""
