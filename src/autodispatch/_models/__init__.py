"""What users hold. Input is checked here, once, before any kernel sees it."""
