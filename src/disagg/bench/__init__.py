"""Times handoffs, beside other ways of moving the same bytes."""
