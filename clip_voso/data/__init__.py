"""Sources of images, the decoder, class lists and shards."""
