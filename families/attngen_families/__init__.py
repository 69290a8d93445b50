"""What exists in attngen: operations, axes, tiles and cards. It needs neither torch nor Jinja."""
