"""Live monitoring: site configuration, alerts, stream segments and retention."""
