"""Every use of torch's private or version-dependent API, so that a new version breaks only this."""
