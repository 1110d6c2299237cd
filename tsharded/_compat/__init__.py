"""Every use of torch's private or version-dependent API, so that a new version breaks only this.

A comment that starts "Until torch N" marks a workaround that can go once N is the oldest version
that tsharded supports. The others wait for a public API.
"""
