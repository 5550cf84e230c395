"""Where data is kept: rings, tables and the stores made of them. Nothing here knows of items or sampling."""
