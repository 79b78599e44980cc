"""What the plugins for serving engines share."""
