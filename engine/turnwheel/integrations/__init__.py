"""Optional bridges to other systems. Each needs the extra of its name."""
