"""What goes into a sandbox and what comes out: repos, context, text copies and citations."""
