"""Private. What runs inside a trainer: quorum, reduction, heal and slot streams."""
