"""Traffic sign classification and detection."""
