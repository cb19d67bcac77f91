"""What the user is told: errors, warnings and progress. Every other part may import it."""
