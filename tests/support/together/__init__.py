"""Every pair of features in one run, checked against eager. See docs/together.md."""
