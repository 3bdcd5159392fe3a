"""Report output formats: terminal, JSON, HTML and JUnit XML."""
