"""Between text and token ids: the guard, the encoder and the decoder."""
