"""Every kernel but attention."""
