"""Text to lines: files, compression, encodings, wrappers and prefixes."""
