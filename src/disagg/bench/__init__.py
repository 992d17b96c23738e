"""Times handoffs beside other ways of moving the same bytes, and tunes a config by those times."""
