"""Process groups, collectives, and the watch on ranks that fall out of step."""
