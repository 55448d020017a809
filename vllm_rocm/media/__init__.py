"""Images as users bring them: files, URLs and objects."""
