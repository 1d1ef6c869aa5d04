"""The web page. It computes nothing itself: all its work is done by the command line's commands."""
