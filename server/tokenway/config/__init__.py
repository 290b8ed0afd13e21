"""Every option, and how flags, variables and a file become one frozen configuration."""
