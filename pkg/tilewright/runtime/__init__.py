"""Arrays, plans and the driver. Nothing here knows any op."""
