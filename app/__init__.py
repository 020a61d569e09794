"""All that talks to a person: the commands, the server and the page."""
