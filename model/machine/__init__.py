"""What Solotron asks of the operating system and the GPU driver."""
