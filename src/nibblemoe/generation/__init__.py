"""Writing text token by token, with any decoder. The integrations supply the decoders."""
