"""Tasks on the user's own data: settings, readers, splits and checks."""
